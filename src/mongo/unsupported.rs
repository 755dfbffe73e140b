//! Detects services that speak MongoDB's protocol but have no oplog. They are recognised by their host names or, behind
//! a tunnel, by their error codes.

use mongodb::error::{CommandError, ErrorKind};
use mongodb::options::ServerAddress;

use crate::code::Code;
use crate::failure::{Failure, Result};

const DOMAINS: [(&str, &str); 4] = [
    (".docdb.amazonaws.com", "Amazon DocumentDB"),
    (".docdb-elastic.amazonaws.com", "Amazon DocumentDB"),
    (".cosmos.azure.com", "Azure Cosmos DB"),
    (".documents.azure.com", "Azure Cosmos DB"),
];

/// MongoDB itself gives none of these for a read of the oplog, or for `getShardMap`.
const UNSUPPORTED: [i32; 5] = [
    59,  // CommandNotFound
    73,  // InvalidNamespace
    115, // CommandNotSupported
    238, // NotImplemented
    303, // DocumentDB's "Feature not supported"
];

/// Runs before any connection is made, so that nobody fixes TLS and passwords only to learn that the service is
/// unsupported.
pub fn check_name(address: &ServerAddress) -> Result<()> {
    let ServerAddress::Tcp { host, .. } = address else { return Ok(()) };
    let host = host.trim_end_matches('.').to_ascii_lowercase();
    match DOMAINS.iter().find(|(domain, _)| host.ends_with(domain)) {
        Some((_, service)) => {
            Err(no_oplog(&address.to_string(), &format!("that is an address of {service}")))
        }
        None => Ok(()),
    }
}

pub fn is_of_other_service(reply: &CommandError) -> bool {
    UNSUPPORTED.contains(&reply.code)
}

/// Separates the errors that show a server to be such a service from all others. The inner error describes the sign.
pub fn detect<T>(outcome: mongodb::error::Result<T>) -> mongodb::error::Result<Result<T, String>> {
    outcome.map(Ok).or_else(|error| match &*error.kind {
        ErrorKind::Command(reply) if is_of_other_service(reply) => {
            Ok(Err(format!("it answers {:?} ({})", reply.message, reply.code)))
        }
        _ => Err(error),
    })
}

pub fn no_oplog(address: &str, sign: &str) -> Failure {
    other_service(address, &format!("offers no oplog: {sign}"))
}

/// `problem` follows the service's address in the message.
pub fn other_service(address: &str, problem: &str) -> Failure {
    Failure::fatal(
        Code::MongodbUnsupported,
        format!("the service at {address} {problem}"),
        "point --uri at MongoDB itself, self-hosted or on Atlas. Amazon DocumentDB, Azure Cosmos DB and the like only \
         speak its protocol, and their change streams differ from MongoDB's; there, use a tool that is made for them",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_told_by_the_end_of_its_host_name() {
        let cause =
            |host| check_name(&ServerAddress::parse(host).unwrap()).err().map(|failure| failure.cause);
        for (host, service) in [
            ("shop.cluster-abc.eu-west-1.docdb.amazonaws.com:27017", "Amazon DocumentDB"),
            ("shop.mongo.COSMOS.azure.com:10255", "Azure Cosmos DB"),
            ("c.shop.mongocluster.cosmos.azure.com", "Azure Cosmos DB"),
        ] {
            let cause = cause(host).unwrap();
            assert!(cause.contains("offers no oplog") && cause.contains(service), "{cause}");
        }
        for host in
            ["shop-00.abc.mongodb.net", "docdb.amazonaws.com.example.org", "ec2-1.compute.amazonaws.com"]
        {
            assert_eq!(cause(host), None);
        }
    }
}
