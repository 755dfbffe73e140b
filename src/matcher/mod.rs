//! MongoDB's filters, evaluated on raw BSON with the meaning that the server gives them.

mod compare;
mod expression;
mod parse;
mod path;
mod predicate;
#[cfg(test)]
mod tests;

pub use self::expression::MatchExpression;
