use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};

use tempfile::TempDir;

use super::*;

/// A compiler whose image is the source's text, with a cache of its own.
struct Fixture {
    root: TempDir,
    settings: Settings,
    identity: &'static str,
    headers: Option<Vec<PathBuf>>,
    compilations: AtomicUsize,
}

impl Compiler for Fixture {
    fn identity(&self) -> String {
        self.identity.into()
    }

    fn compile(&self, source: &Source) -> DriverResult<Compiled> {
        self.compilations.fetch_add(1, Ordering::SeqCst);
        // Gives other threads the chance to miss the entry too.
        thread::sleep(Duration::from_millis(10));
        let inputs = vec![self.root.path().join("library")];
        Ok(Compiled {
            kernels: vec!["kernel".into()],
            image: source.text.clone().into(),
            symbols: source.names.clone(),
            inputs,
            headers: self.headers.clone(),
            has_variables: true,
        })
    }
}

impl Fixture {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let settings = Settings { kernel_cache_dir: Some(root.path().join("cache")), ..Settings::default() };
        Self { root, settings, identity: "one", headers: Some(Vec::new()), compilations: AtomicUsize::new(0) }
    }

    /// Checks the result, and tells whether it took a compilation.
    #[track_caller]
    fn compiles(&self, source: &Source) -> bool {
        let before = self.compilations.load(Ordering::SeqCst);
        let compiled = compile(self, source, &self.settings).unwrap();
        assert_eq!((&compiled.image[..], &compiled.symbols), (source.text.as_bytes(), &source.names));
        assert!(compiled.has_variables);
        self.compilations.load(Ordering::SeqCst) > before
    }

    fn files(&self) -> Vec<PathBuf> {
        fs::read_dir(folder(&self.settings).unwrap()).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

fn source(text: &str) -> Source {
    Source { text: text.into(), names: vec!["f<1>".into(), "g".into()], ..Source::default() }
}

#[test]
fn whatever_affects_the_result_is_in_the_key() {
    let (mut fixture, plain) = (Fixture::new(), source("a"));
    let variants = [
        plain.clone(),
        source("b"),
        Source { headers: vec![("h".into(), "1".into())], ..plain.clone() },
        Source { headers: vec![("h".into(), "2".into())], ..plain.clone() },
        Source { names: Vec::new(), ..plain.clone() },
        Source { fast_math: true, ..plain.clone() },
        Source { line_info: true, ..plain.clone() },
        Source { flags: vec!["-x".into()], ..plain.clone() },
    ];
    assert!(variants.iter().all(|source| fixture.compiles(source)));
    assert!(!variants.iter().any(|source| fixture.compiles(source)));
    fs::write(fixture.root.path().join("library"), "upgraded").unwrap();
    assert!(fixture.compiles(&plain) && !fixture.compiles(&plain));
    fixture.identity = "two";
    assert!(fixture.compiles(&plain));
}

#[test]
fn source_that_reads_unknown_files_is_never_cached() {
    let fixture = Fixture::new();
    let folder = Source { include_dirs: vec!["/".into()], ..source("a") };
    for source in [folder, Source { flags: vec!["-I/".into()], ..source("a") }] {
        assert!(fixture.compiles(&source) && fixture.compiles(&source));
    }
}

#[test]
fn a_header_that_the_compiler_read_counts_by_its_contents_and_an_unknown_one_forbids_caching() {
    let (mut fixture, source) = (Fixture::new(), source("a"));
    let header = fixture.root.path().join("header");
    fixture.headers = Some(vec![header.clone()]);
    for text in ["1", "2"] {
        fs::write(&header, text).unwrap();
        assert!(fixture.compiles(&source) && fixture.compiles(&source), "it may be changing");
        File::options().write(true).open(&header).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        assert!(fixture.compiles(&source) && !fixture.compiles(&source));
    }
    fs::remove_file(&header).unwrap();
    for headers in [Some(vec![header]), Some(vec!["Cargo.toml".into()]), None] {
        fixture.headers = headers;
        assert!(fixture.compiles(&source) && fixture.compiles(&source));
    }
}

#[test]
fn those_that_start_together_compile_once() {
    let (fixture, start) = (Fixture::new(), Barrier::new(8));
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (start.wait(), fixture.compiles(&source("a"))));
        }
    });
    assert_eq!((fixture.compilations.load(Ordering::SeqCst), fixture.files().len()), (1, 1));
}

#[test]
fn a_damaged_entry_costs_one_compilation() {
    let (fixture, other) = (Fixture::new(), Fixture::new());
    assert!(fixture.compiles(&source("abc")) && other.compiles(&source("xyz")));
    let path = fixture.files().remove(0);
    let whole = fs::read(&path).unwrap();
    let flipped =
        (0..whole.len()).step_by(7).map(|at| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat());
    let anothers = fs::read(&other.files()[0]).unwrap();
    for damaged in flipped.chain([Vec::new(), whole[..whole.len() - 1].into(), anothers]) {
        fs::write(&path, damaged).unwrap();
        assert!(fixture.compiles(&source("abc")) && !fixture.compiles(&source("abc")));
    }
}

#[test]
fn the_entries_used_longest_ago_go_first_and_other_files_stay() {
    let mut fixture = Fixture::new();
    let [a, b, c, huge] =
        [("a", 4000), ("b", 4000), ("c", 4000), ("h", 20_000)].map(|(c, n)| source(&c.repeat(n)));
    fixture.settings.kernel_cache_limit = 10_000;
    assert!(fixture.compiles(&a) && fixture.compiles(&b));
    let notes = fixture.root.path().join("cache/notes.txt");
    fs::write(&notes, [0; 20_000]).unwrap();
    for path in fixture.files() {
        File::options().write(true).open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    assert!(!fixture.compiles(&a) && fixture.compiles(&c) && fixture.compiles(&huge));
    assert!(fixture.files().len() == 2 && notes.exists());
    assert!(!fixture.compiles(&a) && !fixture.compiles(&c) && fixture.compiles(&b));
}

#[test]
fn a_cache_that_is_off_or_cannot_be_written_only_compiles() {
    let mut fixture = Fixture::new();
    fixture.settings.kernel_cache = false;
    assert!(fixture.compiles(&source("a")) && fixture.compiles(&source("a")));
    assert_eq!(fs::read_dir(fixture.root.path()).unwrap().count(), 0);
    // A file in the folder's place stops root too.
    fs::write(fixture.root.path().join("cache"), "").unwrap();
    fixture.settings.kernel_cache = true;
    assert!(fixture.compiles(&source("a")) && fixture.compiles(&source("a")));
}

#[cfg(unix)]
#[test]
fn nothing_is_loaded_that_another_user_could_have_written() {
    use std::os::unix::fs::PermissionsExt;
    let fixture = Fixture::new();
    assert!(fixture.compiles(&source("a")));
    let entry = fixture.files().remove(0);
    for path in [&entry, entry.parent().unwrap()] {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
        fs::set_permissions(path, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(fixture.compiles(&source("a")));
    }
}
