use std::fmt;

/// A collection, or with no `coll` a database. The names are bytes, as they are in the oplog.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Namespace<'a> {
    pub db: &'a [u8],
    pub coll: Option<&'a [u8]>,
}

impl<'a> Namespace<'a> {
    /// Splits at the first dot: a database name has none, a collection name may have many.
    #[inline]
    pub fn parse(full_name: &'a [u8]) -> Self {
        match full_name.iter().position(|&byte| byte == b'.') {
            Some(dot) => Self { db: &full_name[..dot], coll: Some(&full_name[dot + 1..]) },
            None => Self { db: full_name, coll: None },
        }
    }

    pub fn database(self) -> Self {
        Self { coll: None, ..self }
    }

    pub fn collection(self, coll: &'a [u8]) -> Self {
        Self { coll: Some(coll), ..self }
    }

    /// Whether the name has the exact form of a collection that the server makes for the length of one command. The
    /// name has to decide, because a stream can start after the `create`, which is not always marked `temp` either.
    #[inline]
    pub fn is_temporary(self) -> bool {
        let coll = self.coll.unwrap_or_default();
        // `$out`, and `mapReduce`, which runs as one.
        if let Some(suffix) = coll.strip_prefix(b"tmp.agg_out.") {
            return is_uuid(suffix);
        }
        // `renameCollection` across databases, and `convertToCapped`.
        if let Some((random, suffix)) = coll.strip_prefix(b"tmp").and_then(|rest| rest.split_at_checked(5)) {
            return random.iter().all(u8::is_ascii_alphanumeric)
                && (suffix == b".renameCollection" || suffix.starts_with(b".convertToCapped."));
        }
        // The compaction and the cleanup of Queryable Encryption.
        coll.starts_with(b"enxcol_.") && coll.ends_with(b".ecoc.compact")
    }

    /// The same for servers before 4.4, which number these collections. On a later one, such a name is a user's.
    pub fn is_temporary_before_4_4(self) -> bool {
        let coll = self.coll.unwrap_or_default();
        let stem = &coll[..coll.iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |last| last + 1)];
        let is_of_map_reduce = stem.starts_with(b"tmp.mr.") || stem.starts_with(b"tmp.mrs.");
        stem != coll && (stem == b"tmp.agg_out." || (is_of_map_reduce && stem.ends_with(b"_")))
    }

    pub fn write_full_name(self, out: &mut Vec<u8>) {
        out.extend_from_slice(self.db);
        if let Some(coll) = self.coll {
            out.push(b'.');
            out.extend_from_slice(coll);
        }
    }

    pub fn full_name(self) -> String {
        let mut name = Vec::new();
        self.write_full_name(&mut name);
        String::from_utf8_lossy(&name).into_owned()
    }
}

fn is_uuid(text: &[u8]) -> bool {
    let groups = text.split(|&byte| byte == b'-');
    groups.clone().map(<[u8]>::len).eq([8, 4, 4, 4, 12])
        && groups.flatten().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Quoted and escaped, so that a name cannot pose as another line of a log.
impl fmt::Display for Namespace<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.full_name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_servers_own_forms_of_name_are_temporary() {
        let is_temporary = |coll: &str| Namespace::parse(format!("db.{coll}").as_bytes()).is_temporary();
        let uuid = "b38eb4b6-a2da-4333-99eb-50c1d2e3f4a5";
        for coll in [
            &format!("tmp.agg_out.{uuid}"),
            "tmpWr8tw.renameCollection",
            "tmpp4coL.convertToCapped.a.b",
            "enxcol_.patients.ecoc.compact",
        ] {
            assert!(is_temporary(coll), "{coll}");
        }
        for coll in [
            &format!("tmp.agg_out.{uuid}.kept"),
            &format!("my.tmp.agg_out.{uuid}"),
            &format!("tmp.agg_out.{}", uuid.replace('b', "x")),
            "tmp.agg_out.2026",
            "tmp",
            "tmp.mr.results",
            "tmp.renameCollection",
            "tmp_2026.renameCollection",
            "tmpWr8tw.renameCollections",
            "tmpp4coL.convertToCapped",
            "enxcol_.patients.ecoc",
        ] {
            assert!(!is_temporary(coll), "{coll}");
        }
    }
}
