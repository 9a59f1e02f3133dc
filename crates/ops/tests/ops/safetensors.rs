use std::fs::{self, File};
use std::path::Path;

use anyaccel::ops::safetensors::{Reader, Writer, replace_file, replace_index};
use anyaccel::{Buffer, Result, bf16, f16};
use tempfile::tempdir;

use crate::on_each_device;

#[track_caller]
fn refused<T>(outcome: Result<T>, cause: &str) {
    let error = outcome.err().expect("it was accepted").to_string();
    assert!(error.contains(cause), "{error}");
}

fn names(folder: &Path) -> Vec<String> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn save(path: impl AsRef<Path>, name: &str, value: f32) -> Result<()> {
    Writer::new().add_slice(name, &[], &[value]).metadata("of", name).replace(path, None)
}

fn value(path: impl AsRef<Path>, name: &str) -> f32 {
    Reader::open(path).unwrap().tensor(name).unwrap().to_vec().unwrap()[0]
}

#[test]
fn buffers_come_back_whole_in_parts_and_as_other_floats() {
    on_each_device(|device| {
        let folder = tempdir().unwrap();
        // More than passes through the host at a time.
        let wide: Vec<f64> = (0..4_200_000).map(f64::from).collect();
        let (buffer, bytes) =
            (Buffer::from_slice(&wide, device).unwrap(), Buffer::from_slice(&[1u8, 2, 3], device).unwrap());
        let mut writer = Writer::new();
        writer.add("bytes", &[3], &bytes).add("wide", &[2, 2_100_000], &buffer).add_slice::<f16>(
            "none",
            &[0, 5],
            &[],
        );
        writer.metadata("step", 7).save(folder.path().join("model.safetensors"), None).unwrap();
        assert_eq!(names(folder.path()), ["model.safetensors"]);

        let reader = Reader::open(folder.path()).unwrap();
        let listed: Vec<_> = reader
            .tensors()
            .map(|tensor| format!("{} {} {:?}", tensor.name(), tensor.dtype(), tensor.shape()))
            .collect();
        assert_eq!(listed, ["bytes U8 [3]", "none F16 [0, 5]", "wide F64 [2, 2100000]"]);
        assert_eq!(reader.metadata()["step"], "7");
        let [bytes, none, tensor] = ["bytes", "none", "wide"].map(|name| reader.tensor(name).unwrap());
        assert_eq!(bytes.load::<u8>(device).unwrap().to_vec(None).unwrap(), [1, 2, 3]);
        assert!(none.load::<f32>(device).unwrap().is_empty());
        assert!(tensor.load::<f64>(device).unwrap().to_vec(None).unwrap() == wide);
        let mut part = Buffer::<f32>::zeroed(600_000, device).unwrap();
        refused(tensor.load_into(3_600_001, &mut part, None), "has 4200000 elements");
        refused(bytes.load_into(0, part.slice_mut(..3).unwrap(), None), "is U8, which cannot be read as f32");
        assert_eq!(part.slice(..3).unwrap().to_vec(None).unwrap(), [0.0; 3]);
        tensor.load_into(3_600_000, &mut part, None).unwrap();
        assert!(part.to_vec(None).unwrap().into_iter().eq((3_600_000..4_200_000).map(|x| x as f32)));
        refused(reader.tensor("other"), "has no tensor \"other\"");
    });
}

#[cfg(target_os = "linux")]
#[test]
fn loading_waits_for_a_busy_simulated_stream_rather_than_fill_the_hosts_memory() {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use anyaccel::{DeviceManager, Priority};
    anyaccel_harness::Sim::cuda().run(|sim| {
        let (folder, device) = (tempdir().unwrap(), anyaccel::manager().unwrap().device(0).unwrap());
        save(folder.path().join("x"), "x", 1.0).unwrap();
        let stream = device.manager().create_stream(device, Priority::NORMAL).unwrap();
        let (reader, loaded) = (Reader::open(folder.path().join("x")).unwrap(), AtomicUsize::new(0));
        let gate = sim.hold(stream.raw().0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..9 {
                    reader.tensor("x").unwrap().load::<f32>(&stream).unwrap();
                    loaded.fetch_add(1, Ordering::SeqCst);
                }
            });
            std::thread::sleep(std::time::Duration::from_millis(300));
            let ahead = loaded.load(Ordering::SeqCst);
            gate.release();
            assert!(ahead <= 1, "{ahead} loads ran ahead");
        });
    });
}

#[test]
fn damaged_files_are_refused_with_the_cause() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("x");
    let open = |bytes: &[u8]| fs::write(&path, bytes).map(|()| Reader::open(&path)).unwrap();
    let file =
        |header: &str, len| [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; len]].concat();
    let entry =
        |dtype, shape, offsets| format!(r#"{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}"#);
    let one = |dtype, shape, offsets, len| file(&format!(r#"{{"a":{}}}"#, entry(dtype, shape, offsets)), len);
    let good = one("F32", "[2]", "[0,8]", 8);
    for len in 0..good.len() {
        refused(open(&good[..len]), "cut or damaged");
    }
    let twins = format!(r#"{{"a":{0},"b":{0}}}"#, entry("F32", "[2]", "[0,8]"));
    for (bytes, cause) in [
        (one("F32", "[2]", "[0,8]", 9), "9 bytes of tensors"),
        (one("F32", "[3]", "[0,8]", 8), "invalid shape"),
        (one("F32", "[2]", "[8,0]", 8), "invalid offset"),
        (one("F32", "[-2]", "[0,8]", 8), "-2"),
        (one("F32", "[4294967296,4294967296]", "[0,0]", 0), "overflow"),
        (one("U8", "[1000000000000000]", "[0,1000000000000000]", 8), "lists 1000000000000000"),
        (one("F33", "[2]", "[0,8]", 8), "F33"),
        (file(&twins, 8), "invalid offset"),
        (file(&format!("{{\"a\":{}", "[".repeat(100_000)), 0), "recursion"),
        (b"version https://git-lfs".to_vec(), "Git LFS"),
        (b"PK\x03\x04\0\0\x08\x08 a pickle".to_vec(), "not a safetensors file"),
    ] {
        refused(open(&bytes), cause);
    }
    refused(Reader::open(folder.path()), "it has no model.safetensors");

    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut bytes = good.clone();
        bytes[rng.usize(..good.len())] = rng.choice(*b"0189-,[]\"\0\xff").unwrap();
        for tensor in open(&bytes).iter().flat_map(Reader::tensors) {
            assert_eq!(tensor.to_vec::<f32>().unwrap().len(), 2);
        }
    }
    let reader = open(&good).unwrap();
    fs::write(&path, "").unwrap();
    refused(reader.tensor("a").unwrap().to_vec::<bf16>(), "cut while it was open");
}

#[test]
fn an_index_commits_its_shards_and_may_not_reach_outside_its_folder() {
    let folder = tempdir().unwrap();
    let (folder, index) = (folder.path(), folder.path().join("model.safetensors.index.json"));
    fs::create_dir(folder.join("1")).unwrap();
    save(folder.join("1/a"), "a", 1.0).and(save(folder.join("1/b"), "b", 2.0)).unwrap();
    save(folder.join("model.safetensors"), "a", 0.0).unwrap();
    refused(replace_index(&index, ["1/a", "1/b"]), "would take the model.safetensors beside it");
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    replace_index(&index, ["1/a", "1/b"]).unwrap();
    refused(replace_index(&index, ["1/a", "1/c"]), "1/c");
    refused(replace_index(&index, ["1/a", "1/a"]), "\"a\" is in");
    assert_eq!([value(folder, "a"), value(&index, "b")], [1.0, 2.0]);
    assert!(Reader::open(folder).unwrap().metadata().keys().eq(["format"]));

    replace_file(&index, "\u{feff}{\"weight_map\":\r\n{\"b\": \"1/b\"}}").unwrap();
    assert_eq!(value(folder, "b"), 2.0);
    for (shard, cause) in
        [("../a", "outside"), ("/a", "outside"), ("1/b", "which lacks it"), ("1", "not a regular file")]
    {
        replace_file(&index, format!(r#"{{"weight_map": {{"a": "{shard}"}}}}"#)).unwrap();
        refused(Reader::open(folder), cause);
    }
}

#[test]
fn a_failed_or_second_save_leaves_the_first_and_a_killed_one_is_cleared_away() {
    let folder = tempdir().unwrap();
    let (path, partial) = (folder.path().join("x"), folder.path().join("x.partial"));
    save(&path, "x", 1.0).unwrap();
    refused(Writer::new().save(&path, None), "exists already");
    refused(Writer::new().add_slice("x", &[2], &[0u8]).replace(&path, None), "not the shape [2]");
    refused(Writer::new().add_slice("__metadata__", &[1], &[0u8]).replace(&path, None), "is taken");
    assert_eq!(names(folder.path()), ["x"]);

    fs::write(&partial, [7; 999]).unwrap();
    let other = File::open(&partial).unwrap();
    fs4::FileExt::lock(&other).unwrap();
    refused(save(&path, "x", 2.0), "another writer");
    fs4::FileExt::unlock(&other).unwrap();
    assert_eq!((value(&path, "x"), fs::read(&partial).unwrap().len()), (1.0, 999));

    let earlier = Reader::open(&path).unwrap();
    save(&path, "x", 3.0).unwrap();
    assert_eq!((value(&path, "x"), names(folder.path())), (3.0, vec!["x".into()]));
    assert_eq!(earlier.tensor("x").unwrap().to_vec::<f32>().unwrap(), [1.0]);
}

#[cfg(unix)]
#[test]
fn a_save_keeps_a_file_private_and_writes_through_no_link() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempdir().unwrap();
    let path = folder.path().join("x");
    save(&path, "x", 1.0).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    save(&path, "x", 2.0).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    symlink(&path, folder.path().join("y.partial")).unwrap();
    refused(save(folder.path().join("y"), "y", 3.0), "is in the way");
    assert_eq!(value(&path, "x"), 2.0);
}

#[test]
fn writers_that_race_leave_one_whole_file_at_every_moment() {
    let folder = tempdir().unwrap();
    let path = &folder.path().join("x");
    save(path, "x", 0.0).unwrap();
    std::thread::scope(|scope| {
        for writer in 1..=4 {
            scope.spawn(move || {
                let own = vec![writer as f32; 5000 * writer];
                for _ in 0..100 {
                    if let Err(error) = Writer::new().add_slice("x", &[own.len()], &own).replace(path, None) {
                        assert!(cfg!(windows) || error.to_string().contains("another writer"), "{error}");
                    }
                    if cfg!(unix) {
                        let found: Vec<f32> =
                            Reader::open(path).unwrap().tensor("x").unwrap().to_vec().unwrap();
                        assert!(found.iter().all(|&value| value == found[0]));
                    }
                }
            });
        }
    });
}

/// `scripts/ci/safetensors_peer.py` writes `theirs`, runs this, and reads `ours`.
#[test]
#[ignore = "needs the files of Python's safetensors"]
fn pythons_files_are_read_and_written_again() -> Result<()> {
    let (folder, device) = (std::path::PathBuf::from(std::env::var_os("FOLDER").unwrap()), crate::cpu());
    let (reader, mut shards) = (Reader::open(folder.join("theirs"))?, Vec::new());
    for tensor in reader.tensors() {
        shards.push(format!("{}.safetensors", shards.len()));
        let path = folder.join("ours").join(&shards[shards.len() - 1]);
        macro_rules! copy {
            ($($dtype:pat => $type:ty),*) => {
                match tensor.dtype().as_str() {$(
                    $dtype => Writer::new()
                        .add_slice(&format!("{} odd", tensor.name()), &[1], &[1u8])
                        .add(tensor.name(), tensor.shape(), &tensor.load::<$type>(device)?)
                        .metadata("note", &reader.metadata()["note"])
                        .save(path, None)?,
                )*}
            };
        }
        copy!("I8" => i8, "I16" => i16, "U16" => u16, "I32" => i32, "U32" => u32, "I64" => i64, "U64" => u64,
            "F16" => f16, "BF16" => bf16, "F32" => f32, "F64" => f64, _ => u8);
    }
    replace_index(folder.join("ours/model.safetensors.index.json"), shards)
}
