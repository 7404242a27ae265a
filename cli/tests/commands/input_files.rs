//! Array files and aliases, for each flag and statement that reads a table.

use raphson_tests::files::{encode_doubles, encode_matlab, encode_npy, encode_npz, zip_npy_files};

use crate::harness::TestDirectory;

/// Its solution is `x + 2*t`, which is not symmetric, so a transposed grid would be detected.
const DRIFT: &str = "domain x in [0, 1], t in [0, 1]; field u; u_t - u_xx = 2; u = x at t = 0; u = x + 2*t on boundary";
const X: [f64; 3] = [0.0, 0.25, 1.0];
const T: [f64; 2] = [0.0, 0.5];

fn measure_reference_error(directory: &TestDirectory, flags: &str) -> f64 {
    directory.run_json(&format!("solve drift.pde --reference {flags}"))["reference_error"].as_f64().unwrap()
}

#[test]
fn grid_in_either_order_and_every_format() {
    let directory = TestDirectory::with_files(&[("drift.pde", DRIFT)]);
    let t_fastest = [0.0, 1.0, 0.25, 1.25, 1.0, 2.0];
    let x_fastest = [0.0, 0.25, 1.0, 1.0, 1.25, 2.0];
    directory.write("a.npz", encode_npz(&[("x", &[3], &X), ("t", &[2], &T), ("u", &[3, 2], &t_fastest)]));
    directory.write(
        "b.NPZ",
        encode_npz(&[("x", &[3, 1], &X), ("t", &[2], &T), ("u", &[2, 3], &x_fastest), ("other", &[1], &[7.0])]),
    );
    directory
        .write("c.mat", encode_matlab(&[("x", &[1, 3], &X), ("t", &[1, 2], &T), ("u", &[3, 2], &x_fastest)], false));
    let single_precision: Vec<u8> = x_fastest.iter().flat_map(|&value| (value as f32).to_be_bytes()).collect();
    let [x, t] = [&X[..], &T].map(|axis| encode_npy("<f8", false, &[axis.len()], &encode_doubles(axis)));
    directory.write(
        "d.npz",
        zip_npy_files(&[("x", x), ("t", t), ("u", encode_npy(">f4", true, &[3, 2], &single_precision))]),
    );
    directory.write("e.dat", "% Model: drift\n% X (m)   t (s)   v (1)   u (K)\n0.25  0.5  9  1.25\n1  0  9  1\n");
    for name in ["a.npz", "b.NPZ", "c.mat", "d.npz", "e.dat"] {
        assert!(measure_reference_error(&directory, name) < 1e-9, "{name}");
    }
    assert_eq!(directory.run_successfully("solve drift.pde --at c.mat").stdout.lines().count(), 7);

    directory.write("off.csv", "x,t,u\n1,0,1.1\n0,0.5,\n");
    assert!((measure_reference_error(&directory, "off.csv") - 0.1 / 1.1).abs() < 1e-9);
}

#[test]
fn missing_column_error_suggests_the_map_flag() {
    let directory = TestDirectory::with_files(&[("drift.pde", DRIFT), ("named.csv", "x,t,temp\n1,0,1\n")]);
    directory.write(
        "r.mat",
        encode_matlab(
            &[("x", &[1, 2], &[0.0, 1.0]), ("tt", &[1, 2], &T), ("uu", &[2, 2], &[0.0, 1.0, 1.0, 2.0])],
            true,
        ),
    );
    directory.assert_rejected("solve drift.pde --reference r.mat", "`--map t=tt --map u=uu`");
    directory.assert_rejected("solve drift.pde --reference r.mat --map t=tt --map u=uu", "--map 'u=uu[x,t]'");
    assert!(measure_reference_error(&directory, "r.mat --map t=tt --map u=uu[x,t]") < 1e-9);
    directory.assert_rejected("solve drift.pde --reference named.csv", "`--map u=temp`");
    directory.assert_rejected("solve drift.pde --reference named.csv --map temp=u", "its own name comes first");
    directory.write("short.npz", encode_npz(&[("x", &[3], &X), ("t", &[2], &T), ("u", &[4], &[0.0; 4])]));
    directory.assert_rejected("solve drift.pde --reference short.npz", "do not match");
    directory.write("new.mat", "MATLAB 7.3 MAT-file");
    directory.assert_rejected("solve drift.pde --reference new.mat", "-v7");
}

#[test]
fn tasks_inputs_observations_and_labels_from_arrays() {
    let fit = "domain x in [0, 1]; field u; unknown k = 1; -u_xx = k; u = 0 on boundary; observe u from \"seen.mat\"";
    let directory = TestDirectory::with_files(&[("fit.pde", fit)]);
    directory.write(
        "k.npz",
        zip_npy_files(&[("k", encode_npy("<i8", false, &[2], &[8i64.to_le_bytes(), 16i64.to_le_bytes()].concat()))]),
    );
    directory.write("f.npz", encode_npz(&[("x", &[3], &X), ("load", &[3], &[2.0; 3])]));
    directory.assert_solves_to(
        "solve rod.pde --tasks k.npz --set f=@f.npz --map f=load --at mid.csv",
        "task,x,u",
        &[&[0.0, 0.5, 2.0], &[1.0, 0.5, 4.0]],
    );

    directory.write("seen.mat", encode_matlab(&[("x", &[1, 2], &[0.5, 0.25]), ("uu", &[1, 2], &[1.0, 0.75])], true));
    assert!((directory.run_json("solve fit.pde --map u=uu")["unknowns"]["k"].as_f64().unwrap() - 8.0).abs() < 1e-6);

    let k = [1.0, 2.0, 3.0, 4.0];
    let x: Vec<_> = (0..=20).map(|index| f64::from(index) / 20.0).collect();
    let u: Vec<_> = k.iter().flat_map(|k| x.iter().map(move |x| k * x * (1.0 - x) / 2.0)).collect();
    directory.write("labels.npz", encode_npz(&[("k", &[4], &k), ("x", &[21], &x), ("u", &[4, 21], &u)]));
    directory.run_successfully("train rod.pde --labels labels.npz -o m.safetensors --steps 5");
    directory.assert_solves_to("solve rod.pde --model m.safetensors --set k=2.4 --at mid.csv", "x,u", &[&[0.5, 0.3]]);
    directory.assert_rejected(
        "train rod.pde --labels labels.npz -o m.safetensors --method pihlora",
        "would not use the labels",
    );
}

#[test]
fn rows_of_different_tasks_are_not_merged() {
    let directory = TestDirectory::with_files(&[
        ("l.csv", "kappa,x,u\n1,0.5,0.125\n2,0.25,0.1875\n"),
        ("r.csv", "x,u\n0.5,0.125\n0.5,0.25\n"),
    ]);
    directory.assert_rejected("train rod.pde -o m.safetensors --labels l.csv", "--map k=kappa");
    directory.assert_rejected("solve rod.pde --reference r.csv", "needs a column `k`");
}
