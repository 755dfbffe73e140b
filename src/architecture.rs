//! Holds the source to docs/architecture.md: modules depend one way, and the pure ones do no I/O.
//!
//! It reads tokens, so it finds a path in an import of any style, in an expression or within a macro.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// All that a pure module may take from other crates, with whatever lies below each path. So a new way to do I/O
/// is refused without being listed. Add only what computes from its arguments.
const PURE_PATHS: &str = "
    std::{array, borrow, cell, char, cmp, collections, convert, error, fmt, hash, hint, iter, marker, mem, num},
    std::{ops, rc, slice, str, io::Write, sync::Arc, time::Duration},
    bson::{Bson, DateTime, Decimal128, Document, Timestamp},
    time::{Duration, OffsetDateTime, UtcDateTime, format_description},
    base64, clap::ValueEnum, crc32fast, hex, hmac, itoa, serde, serde_json, sha2, simdutf8, strsim,
    thiserror, unicode_properties, wildmatch, xxhash_rust, zmij
";
/// The types of dates above can also read the clock.
const CLOCK_READERS: [&str; 3] = ["now", "now_local", "now_utc"];
/// They need no import.
const PRINTING_MACROS: [&str; 5] = ["dbg", "eprint", "eprintln", "print", "println"];
const KEYWORDS_BEFORE_A_PATH: [&str; 12] =
    ["as", "break", "dyn", "else", "for", "if", "impl", "in", "match", "mut", "return", "while"];

type Segments = Vec<String>;

/// Something that the code names.
enum Mention {
    Path(Segments),
    /// Its name and its arguments.
    Macro(String, TokenStream),
}

/// A file of the product, less its tests.
struct Source {
    /// Within `src/`.
    file: PathBuf,
    module: Segments,
    mentions: Vec<Mention>,
}

#[test]
fn pure_modules_do_no_io() {
    let rows = include_str!("../docs/architecture.md").lines().filter(|row| row.ends_with("| none |"));
    let pure = BTreeSet::from_iter(rows.filter_map(|row| row.split(['`', '/', '.']).nth(1)));
    let sources = Vec::from_iter(sources().into_iter().filter(|source| pure.contains(&*source.module[0])));
    assert_eq!(BTreeSet::from_iter(sources.iter().map(|source| &*source.module[0])), pure);

    let manifest: toml::Table = include_str!("../Cargo.toml").parse().unwrap();
    let dependencies = manifest["dependencies"].as_table().unwrap().keys().map(|name| name.replace('-', "_"));
    let crates = BTreeSet::from_iter(dependencies.chain(["std", "core", "alloc"].map(str::to_owned)));
    let allowed = use_trees(&tokens(PURE_PATHS.parse().unwrap()), &[]);
    let is_pure = |path: &[String]| match path {
        [_, .., last] if CLOCK_READERS.contains(&last.as_str()) => false,
        [root, rest @ ..] if root == "crate" => rest.first().is_some_and(|module| pure.contains(&**module)),
        [root, ..] if crates.contains(root) => allowed.iter().any(|prefix| path.starts_with(prefix)),
        _ => true,
    };

    let mut found = BTreeSet::new();
    for source in &sources {
        let paths = source.paths().filter(|path| !is_pure(path)).map(|path| path.join("::"));
        let macros = source.mentions.iter().filter_map(|mention| match mention {
            Mention::Macro(name, _) if PRINTING_MACROS.contains(&name.as_str()) => Some(format!("{name}!")),
            _ => None,
        });
        found.extend(paths.chain(macros).map(|name| format!("{}: {name}", source.file.display())));
    }
    assert!(
        found.is_empty(),
        "leave the I/O to the caller, or if there is none, extend PURE_PATHS: {found:#?}"
    );
}

#[test]
fn modules_depend_one_way() {
    let mut needs = BTreeMap::<String, BTreeSet<String>>::new();
    for source in sources() {
        let own = &source.module[0];
        let used = source.paths().filter(|path| path[0] == "crate").filter_map(|path| path.get(1).cloned());
        needs.entry(own.clone()).or_default().extend(used.filter(|module| module != own));
    }
    // A module that needs none of those left, or that none of them needs, is in no cycle.
    while let Some(module) = needs.keys().find(|&module| {
        needs[module].iter().all(|other| !needs.contains_key(other))
            || needs.values().all(|needed| !needed.contains(module))
    }) {
        needs.remove(&module.clone());
    }
    assert!(needs.is_empty(), "there is a cycle among {:?}", needs.keys());
}

#[test]
fn every_line_of_the_log_has_a_code() {
    let mut found = Vec::new();
    for source in sources() {
        for mention in &source.mentions {
            if let Mention::Macro(name, arguments) = mention
                && ["info", "warn", "error"].contains(&name.as_str())
                && !arguments.to_string().replace(char::is_whitespace, "").starts_with("code=%")
            {
                found.push(format!("{}: {name}!({arguments})", source.file.display()));
            }
        }
    }
    assert!(found.is_empty(), "open each with `code = %Code::..`: {found:#?}");
}

impl Source {
    fn read(src: &Path, file: PathBuf) -> Self {
        let mut module = Vec::from_iter(file.with_extension("").iter().map(|it| it.display().to_string()));
        module.pop_if(|last| last == "mod");
        let mut mentions = Vec::new();
        gather(&tokens(fs::read_to_string(src.join(&file)).unwrap().parse().unwrap()), &mut mentions);
        Self { file, module, mentions }
    }

    /// With `super` spelt out from `crate`.
    fn paths(&self) -> impl Iterator<Item = Segments> {
        self.mentions.iter().filter_map(|mention| {
            let Mention::Path(path) = mention else { return None };
            let levels = path.iter().take_while(|&segment| segment == "super").count();
            let parent = &self.module[..self.module.len().saturating_sub(levels)];
            Some(match levels {
                0 => path.clone(),
                _ => [&["crate".to_owned()], parent, &path[levels..]].concat(),
            })
        })
    }
}

fn sources() -> Vec<Source> {
    let src = Path::new("src");
    let (mut pending, mut sources) = (vec![src.to_owned()], Vec::new());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == "rs") && !path.ends_with("tests.rs") {
            sources.push(Source::read(src, path.strip_prefix(src).unwrap().to_owned()));
        }
    }
    sources
}

fn gather(mut rest: &[TokenTree], mentions: &mut Vec<Mention>) {
    while let [first, after @ ..] = rest {
        match (first, after) {
            (TokenTree::Group(attribute), [keyword, _name, _body, beyond @ ..])
                if attribute.stream().to_string().replace(' ', "") == "cfg(test)" && is(keyword, "mod") =>
            {
                rest = beyond;
            }
            (TokenTree::Group(group), _) => {
                gather(&tokens(group.stream()), mentions);
                rest = after;
            }
            // A keyword must not be taken for the start of a path such as `::std::fs`.
            (TokenTree::Ident(word), _) if KEYWORDS_BEFORE_A_PATH.iter().any(|keyword| word == keyword) => {
                rest = after
            }
            (TokenTree::Ident(_), _) => {
                // Only in `extern crate` does a name follow that word.
                let is_import =
                    is(first, "use") || (is(first, "crate") && matches!(after, [TokenTree::Ident(_), ..]));
                rest = if is_import { after } else { rest };
                let paths = use_tree(&mut rest, &[]);
                if let Some(([bang, TokenTree::Group(arguments)], path)) =
                    rest.first_chunk().zip(paths.first())
                    && is(bang, "!")
                {
                    mentions
                        .extend(path.last().cloned().map(|name| Mention::Macro(name, arguments.stream())));
                }
                // Outside an import, a lone name is a variable or was itself imported.
                mentions.extend(paths.into_iter().filter(|it| is_import || it.len() > 1).map(Mention::Path));
            }
            _ => rest = after,
        }
    }
}

/// Takes `a::b` or `a::{b, c::*}` off the front, and spells out each path in it.
fn use_tree(rest: &mut &[TokenTree], prefix: &[String]) -> Vec<Segments> {
    let mut path = prefix.to_vec();
    take_separator(rest);
    loop {
        match rest.split_off_first() {
            Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
                return use_trees(&tokens(group.stream()), &path);
            }
            Some(TokenTree::Ident(name)) if name != "self" => path.push(name.to_string()),
            _ => {}
        }
        if !take_separator(rest) {
            return Vec::from_iter(Some(path).filter(|path| !path.is_empty()));
        }
    }
}

fn use_trees(list: &[TokenTree], prefix: &[String]) -> Vec<Segments> {
    let trees = list.split(|token| is(token, ",")).filter(|tree| !tree.is_empty());
    trees.flat_map(|mut tree| use_tree(&mut tree, prefix)).collect()
}

fn take_separator(rest: &mut &[TokenTree]) -> bool {
    let is_next = rest.first_chunk::<2>().is_some_and(|pair| pair.iter().all(|token| is(token, ":")));
    if is_next {
        *rest = &rest[2..];
    }
    is_next
}

fn tokens(stream: TokenStream) -> Vec<TokenTree> {
    stream.into_iter().collect()
}

fn is(token: &TokenTree, text: &str) -> bool {
    match token {
        TokenTree::Ident(name) => name == text,
        TokenTree::Punct(mark) => text.chars().eq([mark.as_char()]),
        _ => false,
    }
}
