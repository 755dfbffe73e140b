//! Plans and reads a scan in natural order, which only one `mongod` process can serve.

use std::time::Duration;

use bson::{RawDocumentBuf, cstr, rawdoc};

use super::scanner::{ServerScanner, Target, ids_only, matching, record_id};
use crate::mongo::Reply;
use crate::raw::Value;
use crate::snapshot::collections::ScanError;
use crate::state::Natural;

const RECORDS_PER_SEEK: u32 = 20_000;

/// No other member can continue a natural scan, so a lagging member gets longer to catch up.
const NATURAL_LAG_LIMIT: Duration = Duration::from_secs(3);

pub async fn plan_natural(
    scanner: &ServerScanner,
    target: Target<'_>,
    process: String,
) -> Result<Natural, ScanError> {
    let mut find = ids_only(target.find(1));
    find.append(cstr!("hint"), rawdoc! { "$natural": -1 });
    let last = scanner.each(&scanner.query(target, find).await?, record_id)?.pop();
    scanner.confirm_process(&process).await?;
    Ok(Natural::new(process, last.unwrap_or(0)))
}

/// Reads the next page of the documents that match the filter `wanted`. There is no reply if the read only served to
/// find the scan's place again.
pub async fn read_natural(
    scanner: &ServerScanner,
    target: Target<'_>,
    natural: Natural,
    wanted: Option<RawDocumentBuf>,
    limit: u32,
) -> Result<(Option<Reply>, Natural), ScanError> {
    let mut find =
        if natural.is_seeking() { ids_only(target.find(RECORDS_PER_SEEK)) } else { target.find(limit) };
    if let Some(wanted) = wanted.filter(|_| !natural.is_seeking()) {
        matching(&mut find, wanted);
    }
    find.append(cstr!("hint"), rawdoc! { "$natural": 1 });
    find.append(cstr!("$_requestResumeToken"), true);
    if let Some(resume_after) = natural.resume_after() {
        find.append(cstr!("$_resumeAfter"), rawdoc! { "$recordId": resume_after });
    }
    let read = async {
        let answer = scanner.query(target, find).await;
        // Before 8.0, a restarted server would accept the record id although it may now mean another record.
        scanner.confirm_process(&natural.process).await?;
        answer
    };
    Ok(match scanner.supervised(target.time, NATURAL_LAG_LIMIT, read).await {
        Err(ScanError::RecordDeleted) if natural.resume_after().is_some() => {
            (None, natural.without_resume_record())
        }
        Err(error) => return Err(error),
        Ok(reply) if natural.is_seeking() => (None, natural.after_seek(&scanner.each(&reply, record_id)?)),
        Ok(reply) => {
            let token = reply.resume_token();
            if token.is_none() && !reply.is_empty() {
                return Err(scanner.server.unexpected_reply("it gives no place to go on from").into());
            }
            let advanced = natural.after_read(token.and_then(Value::as_document).and_then(record_id));
            (Some(reply), advanced)
        }
    })
}
