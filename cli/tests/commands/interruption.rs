//! No work and no file is lost to a kill, to Ctrl-C, or to a full disk.

use std::time::Duration;

use crate::harness::{FRONT, TestDirectory, send_signal};

const CHECKPOINT: &str = "m.safetensors.checkpoint";
/// The shortest time between two checkpoints.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(200);

/// Each of five runs is killed four times, so runs that were resumed are also killed.
#[test]
fn training_killed_at_twenty_moments_gives_the_same_model() {
    let directory = TestDirectory::with_files(&[("front.pde", FRONT)]);
    directory.run_successfully("train front.pde -o expected.safetensors --steps 9000 --threads 1");
    let train = "train front.pde -o m.safetensors --steps 9000 --threads 1";
    let mut resumed_count = 0;
    for run_index in 0..5 {
        for kill_index in 4 * run_index..4 * (run_index + 1) {
            let mut process = directory.spawn(&[], train);
            // Half the processes first write a checkpoint, however slow the machine.
            if kill_index % 2 == 1 {
                directory.wait_for_checkpoint(&mut process);
            }
            std::thread::sleep(CHECKPOINT_INTERVAL.mul_f64((f64::from(kill_index) * 0.618).fract()));
            process.kill().and_then(|()| process.wait()).unwrap();
        }
        resumed_count += usize::from(directory.run_json(train)["resumed_at"] != 0);
        assert!(directory.read_bytes("m.safetensors") == directory.read_bytes("expected.safetensors"));
        assert!(!directory.path(CHECKPOINT).exists());
        std::fs::remove_file(directory.path("m.safetensors")).unwrap();
    }
    // On a fast machine a run can finish before its last kill, and then starts again.
    assert!(resumed_count >= 2, "{resumed_count} of 5 runs resumed");
}

#[test]
fn ctrl_c_saves_the_best_model_and_keeps_an_earlier_one() {
    let directory = TestDirectory::with_files(&[("front.pde", FRONT)]);
    let interrupt_training = || {
        let _ = std::fs::remove_file(directory.path(CHECKPOINT));
        let mut process = directory.spawn(&[], "train front.pde -o m.safetensors --steps 10000000");
        directory.wait_for_checkpoint(&mut process);
        send_signal("INT", &process.id().to_string());
        assert_eq!(process.wait().unwrap().code(), Some(1));
    };
    interrupt_training();
    let first_model = directory.read_bytes("m.safetensors");
    interrupt_training();
    assert!(directory.read_bytes("m.safetensors") == first_model);
    for model in ["m.safetensors", "m.partial.safetensors"] {
        assert!(directory.run_json(&format!("eval front.pde --model {model}"))["rel_l2"].as_f64().unwrap() < 1.0);
    }

    // Another run's checkpoint, or a truncated one, is ignored. A file that is not a checkpoint is not overwritten.
    let short_training = "train front.pde -o m.safetensors --steps 3";
    let truncated = directory.read_bytes(CHECKPOINT)[..100].to_vec();
    assert_eq!(directory.run_json(short_training)["resumed_at"], 0);
    directory.write(CHECKPOINT, truncated);
    assert_eq!(directory.run_json(short_training)["resumed_at"], 0);
    directory.write(CHECKPOINT, "my notes");
    directory.assert_rejected(short_training, "in the way");
}

#[test]
fn failed_write_leaves_the_existing_file_unchanged() {
    let directory = TestDirectory::with_files(&[("out.csv", "kept"), ("m.safetensors", "kept"), ("p.png", "kept")]);
    // A limit on the file size makes a write fail partway, as a full disk does.
    let launcher = ["sh", "-c", "trap '' XFSZ; ulimit -f 1; exec \"$0\" \"$@\""];
    for (arguments, file_name) in [
        ("solve rod.pde -o", "out.csv"),
        ("train rod.pde --steps 0 -o", "m.safetensors"),
        ("solve rod.pde --plot", "p.png"),
    ] {
        let output = directory.run_with_launcher(&launcher, &format!("{arguments} {file_name}"));
        assert!(output.exit_code == 2 && output.stderr.contains("cannot write"), "{output:?}");
        assert_eq!(directory.read_text(file_name), "kept");
    }
    assert_eq!(directory.count_files(), 5);
}

#[test]
fn checkpoint_survives_a_run_with_other_flags() {
    let directory = TestDirectory::with_files(&[("front.pde", FRONT)]);
    let train = "train front.pde -o m.safetensors --steps 20000 --threads 1";
    let mut process = directory.spawn(&[], train);
    directory.wait_for_checkpoint(&mut process);
    process.kill().and_then(|()| process.wait()).unwrap();
    assert_eq!(directory.run_json("train front.pde -o m.safetensors --steps 2")["resumed_at"], 0);
    assert_ne!(directory.run_json(train)["resumed_at"], 0);
}
