//! The `raphson` binary, on files that the tests write.

mod harness;
mod input_files;
#[cfg(unix)]
mod interruption;
mod logging;
mod manual;
mod output_files;
#[cfg(unix)]
mod output_paths;
#[cfg(feature = "mpi")]
mod ranks;
mod sweeps;
mod table_dialects;
mod training;

use harness::{ROD, TestDirectory, assert_table};
use serde_json::Value;

#[test]
fn check_explain_and_compile() {
    let directory =
        TestDirectory::with_files(&[("bad.pde", &ROD.replace("k*f", "2k")), ("operator.pde", "u_t = g*u_xx")]);
    assert_eq!(directory.run_json("check rod.pde")["params"][0], "k");
    directory.assert_rejected("check bad.pde", "bad.pde:5:10");
    directory.assert_rejected("check none.pde", "cannot read `none.pde`");
    assert!(directory.run_successfully("explain operator.pde").stdout.contains("δu_t - g*δu_xx = -R1"));
    assert!(directory.run_successfully("explain rod.pde --latex --picard").stdout.contains(r"\delta u_{xx}"));
    assert!(directory.run_successfully("compile operator.pde --emit rust").stdout.contains("pub fn equations"));
    directory.run_successfully("compile rod.pde --emit cuda -o rod.cu");
    assert!(directory.read_text("rod.cu").contains("__global__"));
    directory.assert_rejected("solve operator.pde", "no domain");
}

#[test]
fn solve_reports_and_writes() {
    let directory =
        TestDirectory::with_files(&[("points.csv", "label,x\nb,1.00000001\na,0.25\n"), ("tasks.csv", "k\n8\n16\n")]);
    let output = directory.run_successfully("solve rod.pde --at points.csv -o out.csv --set k=8/2 --tol 1e-9 --json");
    let report: Value = output.stdout.parse().unwrap();
    assert!(
        report["converged"] == true
            && report["error_estimate"].as_f64().unwrap() <= 1e-9
            && report["newton_steps"].as_u64() > Some(0)
    );
    output.assert_solution(&directory.read_text("out.csv"), "x,u", &[&[1.00000001, -2.00000002e-8], &[0.25, 0.375]]);
    directory.assert_solves_to(
        "solve rod.pde --tasks tasks.csv --at mid.csv",
        "task,x,u",
        &[&[0.0, 0.5, 1.0], &[1.0, 0.5, 2.0]],
    );
    directory.run_successfully("solve rod.pde -o grid.csv");
    assert_eq!(directory.read_text("grid.csv").lines().count(), 202);
}

#[test]
fn inputs_from_formulas_and_tables() {
    let directory = TestDirectory::with_files(&[
        ("f.csv", "f,x\n0,0\n0.012,0.1\n1.5,0.5\n12,1\n6.144,0.8\n"),
        ("short.csv", "0 1\n0.7 1\n"),
    ]);
    for value in ["12*x^3", "@f.csv"] {
        directory.assert_solves_to(&format!("solve rod.pde --at mid.csv --set f={value}"), "x,u", &[&[0.5, 0.5625]]);
    }
    directory.assert_rejected("solve rod.pde --set f=@short.csv", "outside its table's range");
    directory.assert_rejected("solve rod.pde --set f=2x", "2*x");
    directory.assert_rejected("solve rod.pde --set q=1", "k, f");
}

#[test]
fn unknown_is_fitted_to_observations() {
    let problem = "domain x in [0, 1]; field u; unknown k = 1; -u_xx = k; u = 0 on boundary; observe u from \"u.csv\"";
    // The least-squares fit of k*x*(1 - x)/2 to these is k = 8, which misses two of the four by 0.1.
    let directory = TestDirectory::with_files(&[
        ("fit.pde", problem),
        ("u.csv", "x,u\n0.5,0.9\n0.5,1.1\n0.2,\n0.1,0.36\n0.9,0.36\n"),
    ]);
    let report = directory.run_json("solve fit.pde");
    assert!((report["unknowns"]["k"].as_f64().unwrap() - 8.0).abs() < 1e-6);
    assert!((report["fit"]["rms_misfit"].as_f64().unwrap() - 0.005f64.sqrt()).abs() < 1e-6);
    directory.assert_rejected("solve fit.pde -o u.csv", "is an input");
}

#[test]
fn text_tables_in_common_dialects() {
    let directory = TestDirectory::with_files(&[]);
    let utf16: Vec<u8> = "\u{feff}x\tnote\r\n0.5\ta\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        "\u{feff}x\r\n0.5\r\n",
        "X;n\n0,5;1\n;\n",
        "x\n0,5\n",
        "Points along x\n\nn,x\n\n1,\" 0.5\"\n",
        "% x  n\n 5e-1  1\n",
        "n, x\r1, .5",
    ];
    for bytes in texts.iter().map(|text| text.as_bytes()).chain([utf16.as_slice()]) {
        directory.write("p.csv", bytes);
        directory.assert_solves_to("solve rod.pde --at p.csv", "x,u", &[&[0.5, 0.25]]);
    }
    for (text, expected_message) in [
        ("x\n0.5\n\n1.5\n", "line 4: the point x = 1.5 is outside"),
        ("x\nnan\n", "line 2: `x` is empty or NaN"),
        ("0.5\n", "no header"),
        ("y\n0.5\n", "`--map x=y`"),
        ("x,n\n0,5,1\n", "more cells than the header"),
        ("x,x\n0,1\n", "two columns"),
        ("n,x\n1,\n", "`x` is empty"),
    ] {
        directory.write("p.csv", text);
        directory.assert_rejected("solve rod.pde --at p.csv", expected_message);
    }
    directory.write("two.pde", format!("{ROD}param q = 1"));
    for (text, expected_message) in
        [("k;task\n1,500;0\n", "decimals or thousands"), ("k,qq\n1,2\n", "`qq`"), ("k\n1\n#DIV/0!\n", "line 3")]
    {
        directory.write("t.csv", text);
        directory.assert_rejected("solve two.pde --tasks t.csv", expected_message);
    }
    directory.write("t.csv", "k,\n8,\n");
    directory.assert_solves_to("solve two.pde --tasks t.csv --at mid.csv", "task,x,u", &[&[0.0, 0.5, 1.0]]);
}

#[test]
fn missed_tolerance_exits_with_1_and_still_writes() {
    let directory = TestDirectory::with_files(&[
        ("blow.pde", "domain t in [0, 2]; field y; y_t = y^2; y = 1 at t = 0"),
        ("t.csv", "t\n0.5\n"),
    ]);
    let output = directory.run("solve blow.pde --at t.csv -o out.csv --json");
    assert!(
        output.exit_code == 1
            && output.stderr.contains("t = 1")
            && output.stdout.parse::<Value>().unwrap()["converged"] == false,
        "{}",
        output.stderr
    );
    assert_table(&directory.read_text("out.csv"), "t,y", &[&[0.5, 2.0]]);
}

#[test]
fn solve_ignores_a_wrong_exact_solution() {
    let directory = TestDirectory::with_files(&[("wrong.pde", &format!("{ROD}exact u = x"))]);
    directory.assert_rejected("check wrong.pde", "does not satisfy");
    assert_eq!(
        directory.run_successfully("solve wrong.pde --at mid.csv").stdout,
        directory.run_successfully("solve rod.pde --at mid.csv").stdout
    );
}

#[test]
fn rejected_command_modifies_no_file() {
    let directory = TestDirectory::with_files(&[("out.csv", "kept")]);
    directory.assert_rejected("solve rod.pde --set k=nan -o out.csv", "nan");
    directory.assert_rejected("solve rod.pde --tol -1 -o out.csv", "between 0 and 1");
    directory.assert_rejected("train rod.pde -o rod.pde", "is an input");
    directory.assert_rejected("train rod.pde -o missing/model.safetensors", "cannot write");
    assert_eq!(directory.read_text("out.csv"), "kept");
    assert_eq!(directory.read_text("rod.pde"), ROD);
    assert_eq!(directory.count_files(), 3);
}

#[test]
fn train_then_solve_and_eval() {
    let directory =
        TestDirectory::with_files(&[("other.pde", &ROD.replace("u = 0", "u = 1")), ("tasks.csv", "k\n1.5\n3.5\n")]);
    assert_eq!(directory.run_json("train rod.pde -o m.safetensors --steps 5 --threads 1")["steps"], 5);
    directory.run_successfully("train rod.pde -o again.safetensors --steps 5 --threads 3");
    assert!(directory.read_bytes("m.safetensors") == directory.read_bytes("again.safetensors"));
    directory.assert_solves_to("solve rod.pde --model m.safetensors --set k=3 --at mid.csv", "x,u", &[&[0.5, 0.375]]);

    let scores = directory.run_json("eval rod.pde --model m.safetensors --tasks tasks.csv");
    assert_eq!(scores["tasks"], 2);
    for key in ["mse", "mse_off_grid", "rel_l2"] {
        assert!(scores[key].as_f64().unwrap() < 1e-6, "{scores}");
    }
    for key in ["solve_one_s", "solve_batched_s_per_task", "estimate_s"] {
        assert!(scores[key].as_f64().unwrap() > 0.0, "{scores}");
    }
    directory.assert_rejected("solve other.pde --model m.safetensors", "another problem");
    assert_eq!(directory.run("solve rod.pde --model m.safetensors --set f=sin(300*x)").exit_code, 1);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs the stub of the driver"]
fn with_no_driver_cuda_is_rejected_and_auto_selects_the_cpu() {
    let directory = TestDirectory::with_files(&[]);
    let output = directory.run("train rod.pde -o m.safetensors --steps 1 --device cuda");
    assert!(output.exit_code == 2 && output.stderr.contains("no NVIDIA driver"), "{}", output.stderr);
    assert_eq!(directory.run_json("train rod.pde -o m.safetensors --steps 1")["device"], "cpu");
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU, or the simulator"]
fn commands_run_on_a_gpu() {
    let directory = TestDirectory::with_files(&[("k.csv", "k\n1.5\n3\n")]);
    assert_eq!(
        directory.run_json("train rod.pde -o m.safetensors --steps 2 --with width=8,depth=2")["device"],
        "cuda:0"
    );
    assert!(directory.run_json("eval rod.pde --model m.safetensors --device cuda")["rel_l2"].as_f64().unwrap() < 1e-4);
    directory.run_successfully("solve rod.pde --model m.safetensors --tasks k.csv --device cuda:0");
    let output = directory.run("eval rod.pde --model m.safetensors --device cuda:99");
    assert!(output.exit_code == 2 && output.stderr.contains("the driver sees"), "{}", output.stderr);
}

#[test]
fn starter_problem_and_completions() {
    let directory = TestDirectory::with_files(&[]);
    directory.run_successfully("new heat");
    assert_eq!(directory.run_json("solve heat.pde")["converged"], true);
    directory.assert_rejected("new rod", "already there");
    for shell in ["bash", "zsh", "fish"] {
        assert!(directory.run_successfully(&format!("completions {shell}")).stdout.contains("reference"), "{shell}");
    }
}

#[test]
fn failing_task_does_not_stop_the_others() {
    let text = "domain x in [0, L]; field u; param L = 1 in [1, 2]; -u_xx = 2; u = 0 on boundary";
    let directory = TestDirectory::with_files(&[("long.pde", text), ("t.csv", "L\n1\n-1\n2\n")]);
    directory.run_successfully("train long.pde -o m.safetensors --steps 1");
    for model in ["", " --model m.safetensors --tol 1e-6"] {
        let output = directory.run(&format!("solve long.pde --tasks t.csv --at mid.csv{model}"));
        assert!(
            output.exit_code == 1 && output.stderr.contains("task 1") && output.stderr.contains("no interval"),
            "{}",
            output.stderr
        );
        assert_table(&output.stdout, "task,x,u", &[&[0.0, 0.5, 0.25], &[2.0, 0.5, 0.75]]);
    }
}

#[test]
fn hypernetwork_with_and_without_newton_steps() {
    let directory = TestDirectory::with_files(&[]);
    let report = directory.run_json(
        "train rod.pde -o h.safetensors --method pihlora --steps 500 --with pinn_width=16,pinn_depth=2,rank=2",
    );
    assert!(report["worst_validation_error"].as_f64() < report["bare_validation_error"].as_f64(), "{report}");
    let [corrected, bare] = ["", " --bare --with tol=0.2"].map(|flag| {
        directory.run_json(&format!("eval rod.pde --model h.safetensors{flag}"))["rel_l2"].as_f64().unwrap()
    });
    assert!(corrected < 1e-2 * bare && bare < 0.1, "{corrected:e} and {bare:e}");
    directory.assert_rejected("train rod.pde -o h.safetensors --with rank=0", "from 1 to 64");
}
