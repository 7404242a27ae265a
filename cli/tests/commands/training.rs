//! The exit codes and reports of `train` and `eval`.

use serde_json::Value;

use crate::harness::{FRONT, ROD, TestDirectory, assert_table};

#[test]
fn inaccurate_model_is_saved_with_exit_code_1() {
    let directory = TestDirectory::with_files(&[("front.pde", &FRONT.replace(", tol = 0.9", ""))]);
    let train = "train front.pde -o m.safetensors --steps 1";
    let output = directory.run(&format!("{train} --json"));
    let report: Value = output.stdout.parse().unwrap();
    assert!(report["worst_validation_error"].as_f64() > Some(1e-2) && report["tol"] == 1e-2, "{report}");
    assert!(output.exit_code == 1 && output.stderr.contains("above the tolerance of 1.0e-2"), "{output:?}");

    let output = directory.run("eval front.pde --model m.safetensors");
    assert!(output.exit_code == 1 && output.stdout.contains("worst_rel_l2"), "{output:?}");
    directory.run_successfully("eval front.pde --model m.safetensors --with tol=0.9");
    directory.run_successfully(&format!("{train} --tol 0.9"));
    directory.assert_rejected(&format!("{train} --tol 2"), "between 0 and 1");
}

#[test]
fn eval_reports_an_error_below_that_of_its_labels() {
    let text = "domain x in [0, 1]; field u; param k = 2 in [1, 4]; -u_xx = k*exp(3*x); u = 0 on boundary";
    let directory = TestDirectory::with_files(&[("source.pde", text)]);
    directory.run_successfully("train source.pde -o m.safetensors --steps 2");
    let output =
        directory.run_successfully("eval source.pde --model m.safetensors --with tol=1e-2,test_tasks=2 --json");
    let scores: Value = output.stdout.parse().unwrap();
    assert!(scores["label_error_estimate"].as_f64() > scores["rel_l2"].as_f64(), "{scores}");
    assert!(output.stderr.contains("a smaller error is not resolved"), "{}", output.stderr);
}

#[cfg(target_os = "linux")]
#[test]
fn training_that_exceeds_the_memory_limit_is_refused() {
    let directory = TestDirectory::with_files(&[]);
    let launcher = ["sh", "-c", "ulimit -v 6000000; exec \"$0\" \"$@\""];
    for flags in [
        "--method hyperpinn --with pinn_width=256,pinn_depth=8",
        "--method iwr --with pinn_width=256,pinn_depth=8,rank=64",
        "--method pinn --with pinn_width=256,pinn_depth=8,pinn_points=30000",
        "--method newton --with width=4096,depth=3,points=4000",
    ] {
        let arguments = format!("train rod.pde -o m.safetensors --threads 2 {flags}");
        let output = directory.run_with_launcher(&launcher, &arguments);
        assert!(output.exit_code == 2 && output.stderr.contains("GB of memory"), "{flags}: {output:?}");
    }
}

#[test]
fn reduced_model_sweeps_with_outputs_and_gradients() {
    let text = format!("{ROD}output middle = u at x = 0.5\n");
    let directory = TestDirectory::with_files(&[("out.pde", &text), ("k.csv", "k\n1.5\n8\n3\n")]);
    let report = directory.run_json("train out.pde -o m.safetensors --threads 1");
    assert!(report["method"] == "reduced" && report.get("break_even_tasks").is_some(), "{report}");
    directory.run_successfully("train out.pde -o again.safetensors --threads 3");
    assert!(directory.read_bytes("m.safetensors") == directory.read_bytes("again.safetensors"));
    assert!(directory.run_json("eval out.pde --model m.safetensors")["worst_rel_l2"].as_f64() < Some(1e-6));

    let sweep = "solve out.pde --model m.safetensors --tasks k.csv --at mid.csv --outputs o.csv --gradient";
    let output = directory.run_successfully(sweep);
    assert_table(&output.stdout, "task,x,u", &[&[0.0, 0.5, 0.1875], &[1.0, 0.5, 1.0], &[2.0, 0.5, 0.375]]);
    assert!(output.stderr.contains("declined 1 of the tasks"), "{}", output.stderr);
    let rows: [&[f64]; 3] =
        [&[0.0, 1.5, 0.1875, 0.125, 0.0, 1.0], &[1.0, 8.0, 1.0, 0.125, 0.0, 1.0], &[2.0, 3.0, 0.375, 0.125, 0.0, 1.0]];
    assert_table(&directory.read_text("o.csv"), "task,k,middle,d(middle)/d(k),error_estimate,converged", &rows);
}
