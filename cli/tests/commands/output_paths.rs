//! No output replaces a file that it should not, or leaves a file behind.

use std::fs::File;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Child;
use std::time::Duration;

use crate::harness::{FRONT, ROD, TestDirectory, assert_table, send_signal};

const ENDLESS_TRAINING: &str = "train front.pde --steps 10000000 --threads 1";

fn list_temporary_files(directory: &TestDirectory) -> Vec<std::fs::DirEntry> {
    let entries = directory.path("").read_dir().unwrap().map(Result::unwrap);
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with('.')).collect()
}

/// Blocks until `process` has a temporary file of at least `min_bytes`.
fn wait_for_temporary_file(directory: &TestDirectory, process: &mut Child, min_bytes: u64) {
    let is_long_enough = |entry: &std::fs::DirEntry| entry.metadata().is_ok_and(|metadata| metadata.len() >= min_bytes);
    while !list_temporary_files(directory).iter().any(is_long_enough) {
        assert_eq!(process.try_wait().unwrap(), None);
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn redirected_streams_are_appended_to() {
    let directory = TestDirectory::with_files(&[("all.csv", "first\n")]);
    let script = "\"$0\" \"$@\" /dev/stdout >>all.csv && \"$0\" \"$@\" /dev/fd/3 3>>all.csv \
                  && { echo first; \"$0\" \"$@\" /dev/stdout; echo last; } >group.csv";
    assert_eq!(directory.run_with_launcher(&["sh", "-c", script], "solve rod.pde --at mid.csv -o").exit_code, 0);
    let table = directory.run_successfully("solve rod.pde --at mid.csv").stdout;
    assert_eq!(directory.read_text("all.csv"), format!("first\n{table}{table}"));
    assert_eq!(directory.read_text("group.csv"), format!("first\n{table}last\n"));
}

#[test]
fn protected_and_invalid_paths_are_rejected_before_the_work() {
    let directory =
        TestDirectory::with_files(&[("front.pde", FRONT), ("locked.csv", "kept"), ("blocked.frames", "kept")]);
    std::fs::set_permissions(directory.path("locked.csv"), std::fs::Permissions::from_mode(0o444)).unwrap();
    symlink("rod.pde", directory.path("link.csv")).unwrap();
    symlink("p.png", directory.path("image.csv")).unwrap();
    let file_count = directory.count_files();
    for (flags, expected_message) in [
        ("-o rod.pde", "`.pde` file"),
        ("-o link.csv", "`.pde` file"),
        ("-o locked.csv", "read-only"),
        ("-o p.png --plot ./p.png", "two outputs"),
        ("-o m.safetensors --plot missing/p.png", "directory does not exist"),
        ("-o new/", "directory"),
        (&format!("-o {}", "m".repeat(300)), "too long"),
    ] {
        directory.assert_rejected(&format!("{ENDLESS_TRAINING} {flags}"), expected_message);
    }
    directory.assert_rejected("compile front.pde --emit rust -o rod.pde", "`.pde` file");
    directory.assert_rejected("solve rod.pde -o image.csv --plot p.png", "two outputs");
    directory.assert_rejected("solve rod.pde -o blocked.vtu", "blocked.frames");
    directory.assert_rejected("solve rod.pde -o u.parquet", "`.csv`, `.npz` or `.vtu`");
    assert_eq!(directory.read_text("rod.pde"), ROD);
    assert_eq!(directory.read_text("locked.csv"), "kept");
    assert_eq!(directory.count_files(), file_count);
}

#[test]
fn second_run_on_one_path_is_rejected_until_the_first_has_ended() {
    let directory = TestDirectory::with_files(&[("front.pde", FRONT)]);
    let mut process = directory.spawn(&[], &format!("{ENDLESS_TRAINING} -o m.safetensors"));
    directory.wait_for_checkpoint(&mut process);
    let train = "train rod.pde --steps 1 -o m.safetensors";
    let output = directory.run(train);
    process.kill().and_then(|()| process.wait()).unwrap();
    assert!(output.exit_code == 2 && output.stderr.contains("another run is writing it"), "{output:?}");
    directory.run_successfully(train);
}

#[test]
fn ctrl_c_keeps_the_finished_tasks_of_a_sweep() {
    let tasks: String = (1..=100_000).map(|k| format!("{k}\n")).collect();
    let directory = TestDirectory::with_files(&[("k.csv", &format!("k\n{tasks}")), ("out.csv", "earlier")]);
    let mut process = directory.spawn(&[], "solve rod.pde --tasks k.csv --at mid.csv -o out.csv --plot p.png");
    wait_for_temporary_file(&directory, &mut process, 100);
    send_signal("INT", &process.id().to_string());
    assert_eq!(process.wait().unwrap().code(), Some(1));
    assert!(list_temporary_files(&directory).is_empty());

    let table = directory.read_text("out.csv");
    let indices = table.lines().skip(1).map(|line| line.split(',').next().unwrap().parse::<f64>().unwrap());
    let rows: Vec<_> = indices.map(|index| [index, 0.5, (index + 1.0) / 8.0]).collect();
    assert!(rows.len() > 1);
    assert_table(&table, "task,x,u", &rows.iter().map(|row| &row[..]).collect::<Vec<_>>());
}

#[test]
fn hangup_does_not_stop_a_run_under_nohup() {
    let directory = TestDirectory::with_files(&[("front.pde", FRONT)]);
    let mut process = directory.spawn(&["nohup"], &format!("{ENDLESS_TRAINING} -o m.safetensors"));
    directory.wait_for_checkpoint(&mut process);
    send_signal("HUP", &process.id().to_string());
    // A run that stops writes one more checkpoint, and then its model.
    directory.wait_for_checkpoint(&mut process);
    directory.wait_for_checkpoint(&mut process);
    let has_stopped = directory.path("m.safetensors").exists();
    process.kill().and_then(|()| process.wait()).unwrap();
    assert!(!has_stopped);
}

/// A preloaded library logs the calls whose order decides what survives a power failure.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[test]
fn model_is_durable_before_its_checkpoint_is_removed() {
    const LOGGER: &str = r#"
        #include <cstdio>
        #include <fcntl.h>
        #include <sys/stat.h>
        #include <unistd.h>
        extern "C" int fsync(int file) {
            struct stat status;
            fstat(file, &status);
            dprintf(1, S_ISDIR(status.st_mode) ? "sync_directory " : "sync_file ");
            return 0;
        }
        extern "C" int rename(const char *from, const char *to) {
            dprintf(1, "rename ");
            return renameat(AT_FDCWD, from, AT_FDCWD, to);
        }
        extern "C" int unlink(const char *path) {
            dprintf(1, "unlink:%s", path);
            return unlinkat(AT_FDCWD, path, 0);
        }"#;
    let directory = TestDirectory::with_files(&[("logger.cpp", LOGGER)]);
    let launcher = ["sh", "-c", "c++ -shared -fPIC logger.cpp -o logger.so && LD_PRELOAD=./logger.so \"$0\" \"$@\""];
    let output = directory.run_with_launcher(&launcher, "train rod.pde --steps 1 -o m.safetensors");
    assert!(output.stdout.ends_with("sync_file rename sync_directory unlink:m.safetensors.checkpoint"), "{output:?}");
}

#[test]
fn no_frame_of_an_earlier_run_remains() {
    let directory = TestDirectory::with_files(&[("own.pvd", "kept")]);
    let solve_with_times = |time_count: usize| {
        let problem = "domain x in [0, 1], t in [0, 1]; field u; u_t = 1; u = x at t = 0";
        directory.write("drift.pde", format!("{problem}; method {{ grid = [3, {time_count}] }}"));
        directory.run_successfully("solve drift.pde -o out.vtu");
        directory.path("out.frames").read_dir().unwrap().count()
    };
    assert_eq!(solve_with_times(5), 5);
    assert_eq!(solve_with_times(2), 2);
    directory.run_successfully("solve rod.pde -o out.vtu");
    assert!(!directory.path("out.pvd").exists() && !directory.path("out.frames").exists());

    solve_with_times(2);
    File::create(directory.path("out.frames/notes.txt")).unwrap();
    directory.run_successfully("solve rod.pde -o out.vtu");
    directory.run_successfully("solve rod.pde -o own.vtu");
    assert!(directory.path("out.frames/notes.txt").exists() && directory.read_text("own.pvd") == "kept");
    assert!(list_temporary_files(&directory).is_empty());
}
