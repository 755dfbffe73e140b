use crate::code::Code;
use crate::config::{Format, PoolMode, Settings};
use crate::event::Namespace;
use crate::failure::{Failure, Result};

/// Fails if tasks could publish two changes of one record key out of order. Which key is right then depends on the consumers, so it is not left to a default.
pub async fn check_record_key(
    settings: &Settings,
    sharded_beyond_id: impl Future<Output = Result<Vec<String>>>,
) -> Result<()> {
    if settings.pool_mode() != PoolMode::Shards || settings.key_is_chosen {
        return Ok(());
    }
    let names = sharded_beyond_id.await?;
    let mut namespaces = names.iter().map(|name| Namespace::parse(name.as_bytes()));
    let Some(namespace) = namespaces.find(|&it| settings.decoder.filter.watches(it)) else { return Ok(()) };
    let separate_keys = match settings.format {
        Format::ChangeEvent => "give --key document-key, so that the two have different record keys; or ",
        Format::Debezium | Format::Row => "",
    };
    Err(Failure::usage(
        Code::PoolKeyRequired,
        format!(
            "--pool shards needs a --key, as {namespace} is not sharded by _id alone: a change of shard key can be a \
             delete on one shard and an insert on another, and this mode may publish those in either order"
        ),
        format!(
            "{separate_keys}give --key id, if shard keys never change; or use --pool standby, which keeps them in order"
        ),
    ).with_ns(namespace.full_name()))
}
