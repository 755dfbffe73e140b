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

/// Quoted and escaped, so that a name cannot pose as another line of a log.
impl fmt::Display for Namespace<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.full_name())
    }
}
