//! What each file of the product names. It reads tokens, so it finds a path in an import of any style, in an expression
//! or within a macro.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

const KEYWORDS_BEFORE_A_PATH: [&str; 12] =
    ["as", "break", "dyn", "else", "for", "if", "impl", "in", "match", "mut", "return", "while"];

pub type Segments = Vec<String>;

/// Something that the code names.
pub enum Mention {
    Import(Segments),
    /// A `pub use`, which passes an item on and does not depend on it.
    Reexport(Segments),
    /// In an expression or a type. It may be a single name.
    Path(Segments),
    /// With its arguments.
    Macro(String, TokenStream),
}

/// A file of the product, less its tests.
pub struct SourceFile {
    /// Within `src/`.
    pub file: PathBuf,
    pub module: Segments,
    pub mentions: Vec<Mention>,
}

impl SourceFile {
    pub fn all() -> Vec<Self> {
        let src = Path::new("src");
        let is_test = |path: &Path| {
            ["tests.rs", "tests", "testing.rs", "architecture", "simulator"]
                .iter()
                .any(|it| path.ends_with(it))
        };
        let (mut pending, mut sources) = (vec![src.to_owned()], Vec::new());
        while let Some(path) = pending.pop() {
            if path.is_dir() {
                pending.extend(
                    path.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|it| !is_test(it)),
                );
            } else {
                sources.push(Self::read(src, path.strip_prefix(src).unwrap().to_owned()));
            }
        }
        sources
    }

    fn read(src: &Path, file: PathBuf) -> Self {
        let mut module = Vec::from_iter(file.with_extension("").iter().map(|it| it.display().to_string()));
        module.pop_if(|last| last == "mod");
        let mut mentions = Vec::new();
        gather(&tokens(fs::read_to_string(src.join(&file)).unwrap().parse().unwrap()), &mut mentions);
        Self { file, module, mentions }
    }

    /// All the paths that it depends on, spelt out from their crates.
    pub fn paths(&self) -> impl Iterator<Item = Segments> {
        let imports = BTreeMap::from_iter(self.mentions.iter().filter_map(|mention| match mention {
            Mention::Import(path) => Some((path.last()?, self.absolute(path))),
            _ => None,
        }));
        self.mentions.iter().filter_map(move |mention| match mention {
            Mention::Import(path) => Some(self.absolute(path)),
            // A single name is a variable, or is defined here, or has an import of its own.
            Mention::Path(path) if path.len() > 1 => Some(
                imports
                    .get(&path[0])
                    .map_or_else(|| self.absolute(path), |import| [import, &path[1..]].concat()),
            ),
            _ => None,
        })
    }

    /// The file that defines the item at the end of `path`, through any re-exports. `None` for another crate's.
    pub fn defining<'a>(all: &'a [Self], path: &[String]) -> Option<&'a Self> {
        let path = path.strip_prefix(&["crate".to_owned()])?;
        let holder = all.iter().filter(|it| path.starts_with(&it.module)).max_by_key(|it| it.module.len())?;
        let reexported = holder.mentions.iter().find_map(|mention| match mention {
            Mention::Reexport(target) if target.last() == path.get(holder.module.len()) => Some(target),
            _ => None,
        });
        reexported.map_or(Some(holder), |target| Self::defining(all, &holder.absolute(target)))
    }

    fn absolute(&self, path: &[String]) -> Segments {
        let levels = path.iter().take_while(|&segment| segment == "super").count();
        let child = Path::new("src").join(self.module.join("/")).join(&path[0]);
        if levels == 0 && !child.is_dir() && !child.with_extension("rs").exists() {
            return path.to_vec();
        }
        [&["crate".to_owned()], &self.module[..self.module.len() - levels], &path[levels..]].concat()
    }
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
            (TokenTree::Ident(_), [keyword, beyond @ ..]) if is(first, "pub") && is(keyword, "use") => {
                rest = beyond;
                mentions.extend(use_tree(&mut rest, &[]).into_iter().map(Mention::Reexport));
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
                mentions.extend(paths.into_iter().map(if is_import {
                    Mention::Import
                } else {
                    Mention::Path
                }));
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

pub fn use_trees(list: &[TokenTree], prefix: &[String]) -> Vec<Segments> {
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

pub fn tokens(stream: TokenStream) -> Vec<TokenTree> {
    stream.into_iter().collect()
}

fn is(token: &TokenTree, text: &str) -> bool {
    match token {
        TokenTree::Ident(name) => name == text,
        TokenTree::Punct(mark) => text.chars().eq([mark.as_char()]),
        _ => false,
    }
}
