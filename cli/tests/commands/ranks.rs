//! Several ranks under Open MPI, against one.

use serde_json::Value;

use crate::harness::{FRONT, TestDirectory, send_signal};

fn mpirun(rank_count: &str) -> [&str; 7] {
    [
        "env",
        "OMPI_ALLOW_RUN_AS_ROOT=1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
        "mpirun",
        "--oversubscribe",
        "-n",
        rank_count,
    ]
}

fn get_last_loss(report: &Value) -> f64 {
    report["history"].as_array().unwrap().last().unwrap()["loss"].as_f64().unwrap()
}

/// A loss after several steps depends on every gradient before it. With `newton` the order of summation differs, and
/// from its second step SOAP amplifies that rounding error, so a unit test compares those gradients directly.
#[test]
fn ranks_take_the_same_steps_as_one() {
    let directory = TestDirectory::with_files(&[("front.pde", FRONT)]);
    let train = "train front.pde -o m.safetensors --threads 1 --with precision=double,pinn_width=8";
    for (method, step_count) in [("newton", 2), ("pihlora", 6), ("tsb", 6)] {
        let arguments = format!("{train} --steps {step_count} --method {method}");
        // After so few steps a model may be above its tolerance, and then exits with 1.
        let expected = directory.run(&format!("{arguments} --json"));
        let expected_loss = get_last_loss(&expected.stdout.parse().unwrap());
        // With five ranks, one has no task.
        for rank_count in ["2", "5"] {
            let output = directory.run_with_launcher(&mpirun(rank_count), &format!("{arguments} --json"));
            assert_eq!(output.exit_code, expected.exit_code, "{method}: {output:?}");
            let loss = get_last_loss(&output.stdout.parse().unwrap());
            assert!((loss / expected_loss - 1.0).abs() < 1e-6, "{method}: expected {expected_loss:e}, got {loss:e}");
        }
    }
}

#[test]
fn ranks_share_a_sweep() {
    let directory = TestDirectory::with_files(&[("k.csv", "k\n1\n2\n4\n")]);
    directory.run_successfully("train rod.pde -o m.safetensors --steps 2");
    for (rank_count, flags) in [("2", ""), ("2", " --model m.safetensors"), ("4", " --model m.safetensors")] {
        let arguments = format!("solve rod.pde --tasks k.csv --at mid.csv{flags}");
        let output = directory.run_with_launcher(&mpirun(rank_count), &arguments);
        output.assert_solution(&output.stdout, "task,x,u", &[&[0.0, 0.5, 0.125], &[1.0, 0.5, 0.25], &[2.0, 0.5, 0.5]]);
    }
    let output = directory.run_with_launcher(&mpirun("2"), "solve rod.pde --set q=1");
    assert!(
        output.exit_code == 2 && output.stderr.contains("ends the run") && output.stderr.contains("cannot set `q`"),
        "{output:?}"
    );
}

#[test]
fn only_the_first_rank_logs() {
    let directory = TestDirectory::with_files(&[("k.csv", "k\n1\n2\n4\n")]);
    let output = directory.run_with_launcher(&mpirun("3"), "solve rod.pde --tasks k.csv -v");
    assert!(output.exit_code == 0 && output.stderr.matches("raphson: starting").count() == 1, "{output:?}");
}

#[test]
fn killed_rank_ends_the_run_and_the_checkpoint_resumes() {
    let directory = TestDirectory::with_files(&[("front.pde", FRONT)]);
    let train = "train front.pde -o m.safetensors --steps 8000 --threads 1";
    let record_process_id = ["sh", "-c", "echo $$ >pid$OMPI_COMM_WORLD_RANK; exec \"$0\" \"$@\""];
    let mut process = directory.spawn(&[&mpirun("2")[..], &record_process_id].concat(), train);
    directory.wait_for_checkpoint(&mut process);
    send_signal("KILL", &directory.read_text("pid1"));
    assert!(!process.wait().unwrap().success() && !directory.path("m.safetensors").exists());
    let report: Value = directory.run_with_launcher(&mpirun("2"), &format!("{train} --json")).stdout.parse().unwrap();
    assert!(report["resumed_at"].as_u64() > Some(0) && report["steps"] == 8000);
}
