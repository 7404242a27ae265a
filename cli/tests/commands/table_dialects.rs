//! Tables as other programs write them. Each is read correctly, or rejected with its cause.

use raphson_tests::files::{
    encode_doubles, encode_matlab, encode_matlab_variable, encode_npy, encode_npz, zip_npy_files,
};

use crate::harness::{TestDirectory, assert_table};

/// Its solution is `x + 2*t`.
const DRIFT: &str = "domain x in [0, 1], t in [0, 1]; field u; u_t = 2; u = x at t = 0";
/// Its solution is `p + q*x`.
const RAMP: &str = "domain x in [0, 1]; field u; param p = 1; param q = 1; u_x = q; u = p at x = 0";

fn create_directory() -> TestDirectory {
    TestDirectory::with_files(&[("drift.pde", DRIFT), ("ramp.pde", RAMP)])
}

/// Asserts that the file `name` gives `--at` the points `expected`.
#[track_caller]
fn assert_points(directory: &TestDirectory, name: &str, expected: &[[f64; 2]]) {
    let rows: Vec<_> = expected.iter().map(|&[x, t]| [x, t, x + 2.0 * t]).collect();
    let output = directory.run_successfully(&format!("solve drift.pde --at {name}"));
    assert_table(&output.stdout, "x,t,u", &rows.iter().map(|row| &row[..]).collect::<Vec<_>>());
}

fn measure_reference_error(directory: &TestDirectory, arguments: &str) -> f64 {
    directory.run_json(&format!("solve {arguments}"))["reference_error"].as_f64().unwrap()
}

#[test]
fn every_row_is_read_under_the_right_header() {
    let directory = create_directory();
    for (index, text) in [
        "# t x\n0.5 0.25\n# t x\n0 0.75\n",
        "t,x\n0.5,0.25\n\u{feff}t,x\n0,0.75\n",
        "id,t,x\na,0.5,0.25\nid,t,x\n2,0,0.75\n",
        "t x\n# x t swapped\n# x t\u{b0}\n0.5 0.25\n# x and t of gauge B, \"new\n0 0.75\n",
        "x t\n\nt x\n0.5\t0.25\n0 \t0.75\n",
        "Gauges in x and t\n2031\nrate,100\naxes,x,t\nruns,1,2\nt,x\n0.5,0.25\n0,0.75\n",
        "# t,x\n0.5 0.25\n0 0.75\n",
        "# t x\n0.5,0.25\n0,0.75\n",
        "t[s];x(m)\n0,5;0,25\n0;0,75\n",
        "t (s)  k (W/(m K))  x (m)\n0.5 9 0.25\n0 9 0.75\n",
        "\"t\" \"x\"\n\"1\" 0.5 0.25\n\"2\" 0 0.75\n",
        "\"t\" \"x\" \"site\"\n\"1\" 0.5 0.25 \"a b\"\n\"2\" 0 0.75 \"c\"\n",
        "#####\nid;t;x\n# x t\na;0.5;0.25\nb;0;0.75\n",
        "t x\n1 0.5 0.25\n2 0 0.75\n",
        "t\tx\nupper\t0.5\t0.25\nlower\t0\t0.75\n",
        "\"\",\"t\",\"x\",\"v\"\n\"1\",0.5,0.25,NA\n\"2\",0,0.75,1\n",
        "   t   x\n  5.0D-01  0.25d+00\n  0.1-100  7.5E-01\n",
        "t,x,note\n0.5,0.25,\"two\nlines, \"\"quoted\"\"\"\n0,0.75,5\" pipe\n",
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("p{index}.txt");
        directory.write(&name, text);
        assert_points(&directory, &name, &[[0.25, 0.5], [0.75, 0.0]]);
    }
}

#[test]
fn ambiguous_or_damaged_text_is_rejected() {
    let directory = create_directory();
    for (text, expected_message) in [
        ("# Fields: x t u\n0.5 0.25 1\n", "line 2: this row has fewer cells"),
        ("x,t,u\n0.5,0.25,1\n0.5,0.2", "line 3: this row has fewer cells"),
        ("x t\n1 0.5 0.25\n", "line 2: this row has more cells"),
        ("x t\n1 0.5 0.25\n1 0.75 0\n", "line 3: this row has more cells"),
        ("x,t\n0.5\nx,t\n0.5,0.25\n", "line 2: this row has fewer cells"),
        ("0.5 0.25\n# x t\n0.75 0\n", "line 1: these numbers are above the table"),
        ("# x t\n0.5 0.25\n# t x\n0.75 0\n", "line 3: this header differs"),
        ("x,t\n0.5,0.25\nt,x\n0.75,0\n", "line 3: `t` under `x`"),
        ("x,t,note\n0.5,0.25,\"open\n", "line 2: a quote"),
        ("x,t,note\n0,0,a\n0.5,0,\"\n0.75,0,\"\n1,0,b\n", "line 3: a quote"),
    ] {
        directory.write("p.txt", text);
        directory.assert_rejected("solve drift.pde --at p.txt", expected_message);
    }
}

#[test]
fn title_does_not_decide_the_order_of_an_inputs_columns() {
    let directory = create_directory();
    let solve = "solve rod.pde --set f=@f.txt --at mid.csv --also f";
    for text in [
        "# source versus x\n0,0\n1,12\n",
        "f of x\n0 0\n1 12\n",
        "# along x\n0,0\n1,12\n",
        "position;source\n0;0\n1;12\n",
        "source,x\n0,0\n12,1\n",
        "# f x\n0 0\n12 1\n",
    ] {
        directory.write("f.txt", text);
        assert_table(&directory.run_successfully(solve).stdout, "x,u,f", &[&[0.5, 1.5, 6.0]]);
    }
    for text in ["# along x\n0 0\n1 12\n", "source,x\nW,m\n0,0\n12,1\n"] {
        directory.write("f.txt", text);
        directory.assert_rejected(solve, "line 1: this may be a title");
    }
    directory.write("f.txt", "n/a,0\n0,0\n1,12\n");
    directory.assert_rejected(solve, "line 1: this may be a note");
}

#[test]
fn comsol_columns_become_rows() {
    let directory = create_directory();
    directory.write("t.txt", "% Nodes: 2\n% X  u (K) @ t=0  u (K) @ t=0.25\n0.5 0.5 1\n1 1 1.5\n");
    assert_points(&directory, "t.txt", &[[0.5, 0.0], [0.5, 0.25], [1.0, 0.0], [1.0, 0.25]]);
    assert!(measure_reference_error(&directory, "drift.pde --reference t.txt") < 1e-9);

    directory.write("k.csv", "p,q\n3,4\n1,2\n");
    for text in [
        "% x  u (m) @ p=1, q=2  u (m) @ p=3, q=4\n0.5 2 5\n",
        "% x  u @ 1: p=1; q=2  u @ 2: p=3; q=4\n0.5 2 5\n",
        "% x,u (m) @ p=1, q=2,\"u (m) @ p=3, q=4\"\n0.5,2,5\n",
    ] {
        directory.write("r.txt", text);
        assert!(measure_reference_error(&directory, "ramp.pde --tasks k.csv --reference r.txt") < 1e-9, "{text}");
    }
    directory.assert_rejected("solve ramp.pde --reference r.txt", "no values for the task");
    directory.write("r.txt", "% x  u @ Pe=1  u @ Pe=3\n0.5 1.5 3.5\n");
    directory.assert_rejected("solve ramp.pde --reference r.txt", "Pe=3");
    assert!(measure_reference_error(&directory, "ramp.pde --reference r.txt --map p=Pe --set p=3") < 1e-9);
    directory.assert_solves_to("solve ramp.pde --at r.txt", "x,u", &[&[0.5, 1.5]]);
}

#[test]
fn each_alias_matches_and_each_column_serves_one_name() {
    let directory = create_directory();
    directory.write("hot.pde", "domain x in [0, 1], t in [0, 1]; field T; T_t = 2; T = x at t = 0");
    directory.write("r.csv", "x,clock,T,u\n0.5,0.25,1,7\n");
    directory.write("p.csv", "x,t\n0.5,0.5\n");
    directory.assert_rejected("solve drift.pde --reference r.csv --map u=T", "no column `t`");
    directory.assert_rejected("solve hot.pde --at r.csv", "no column `t`");
    directory.assert_rejected("solve drift.pde --reference r.csv --map t=clock --map u=clock", "for both `t` and `u`");
    directory.assert_rejected("solve drift.pde --reference r.csv --map t=clock --map u=TT", "matches nothing");
    directory.assert_rejected("train rod.pde -o m.safetensors --map k=kappa", "matches nothing");
    directory.assert_rejected("check rod.pde --map u=T", "matches nothing");
    // An alias need not match in every file.
    assert!(
        measure_reference_error(&directory, "drift.pde --at p.csv --reference r.csv --map t=clock --map u=T") < 1e-9
    );
}

#[test]
fn square_and_sparse_grids() {
    let directory = create_directory();
    let [x, t] = [&[0.25, 1.0][..], &[0.0, 0.5]];
    let grid = [[0.25, 0.0], [0.25, 0.5], [1.0, 0.0], [1.0, 0.5]];
    let x_fastest = [0.25, 1.0, 1.25, 2.0];
    directory.write("sparse.npz", encode_npz(&[("x", &[1, 2], x), ("t", &[2, 1], t), ("u", &[2, 2], &x_fastest)]));
    assert!(measure_reference_error(&directory, "drift.pde --reference sparse.npz") < 1e-9);
    directory.write("axes.npz", encode_npz(&[("x", &[2, 1], x), ("t", &[1, 2], t)]));
    assert_points(&directory, "axes.npz", &grid);
    directory.write("columns.mat", encode_matlab(&[("x", &[2, 1], x), ("t", &[1, 2], t)], false));
    assert_points(&directory, "columns.mat", &[grid[0], grid[3]]);

    directory.write("square.npz", encode_npz(&[("x", &[2], x), ("t", &[2], t), ("w", &[2, 2], &x_fastest)]));
    assert_points(&directory, "square.npz --map u=w[t,x]", &grid);
    directory.assert_rejected("solve drift.pde --at square.npz", "may be columns, or the axes");

    directory.write(
        "fit.pde",
        "domain x in [0, 1]; field u; unknown k = 1; u_x = k; u = 0 at x = 0; observe u from \"o.npz\"",
    );
    directory.write("o.npz", encode_npz(&[("x", &[2], x), ("u", &[3], &[1.0; 3])]));
    directory.assert_rejected("solve fit.pde", "do not match");
}

#[test]
fn narrow_and_unsupported_numpy_types() {
    let directory = create_directory();
    let write_tasks = |dtype: &str, q: &[u8]| {
        let p = encode_npy("<f8", false, &[1], &encode_doubles(&[1.0]));
        let note = encode_npy("|O", false, &[1], b"pickled");
        directory.write("k.npz", zip_npy_files(&[("p", p), ("q", encode_npy(dtype, false, &[1], q)), ("note", note)]));
    };
    let solve = "solve ramp.pde --tasks k.npz --at mid.csv";
    // 3 in half precision.
    write_tasks("<f2", &[0x00, 0x42]);
    directory.assert_solves_to(solve, "task,x,u", &[&[0.0, 0.5, 2.5]]);
    for (dtype, bytes, expected_message) in
        [("<U1", &b"3\0\0\0"[..], "supplies `q`"), ("<c16", &[0; 16], "is complex"), ("<f8", &[0; 5], "damaged")]
    {
        write_tasks(dtype, bytes);
        directory.assert_rejected(solve, expected_message);
    }

    // Both ends round outwards in single precision.
    directory.write("far.pde", "domain x in [20.3, 20.7]; field u; u_x = 1; u = 0 at x = 20.3");
    let write_points = |x: [f32; 2]| {
        directory
            .write("p.npz", zip_npy_files(&[("x", encode_npy("<f4", false, &[2], &x.map(f32::to_le_bytes).concat()))]));
    };
    write_points([20.3, 20.7]);
    assert_table(&directory.run_successfully("solve far.pde --at p.npz").stdout, "x,u", &[&[20.3, 0.0], &[20.7, 0.4]]);
    write_points([20.3, 20.7001]);
    directory.assert_rejected("solve far.pde --at p.npz", "outside the domain");
}

#[test]
fn matlab_workspace_with_other_classes() {
    let directory = create_directory();
    let solve = "solve ramp.pde --tasks k.mat --at mid.csv";
    for is_compressed in [false, true] {
        let encode = |name, class, data_type, data: &[u8]| {
            encode_matlab_variable(name, &[1, 1], class, data_type, data, is_compressed)
        };
        let mut workspace = encode_matlab(&[("p", &[1, 1], &[1.0])], is_compressed);
        // A cell, a struct, characters, a function handle, an object, and the objects' unnamed data.
        for (name, class) in [("c", 1), ("s", 2), ("title", 4), ("handle", 16), ("text", 17), ("", 9)] {
            workspace.extend(encode(name, class, 2, b"opaque"));
        }
        let with_int32 = [workspace.clone(), encode("q", 12, 5, &(-3i32).to_le_bytes())].concat();
        directory.write("k.mat", &with_int32);
        directory.assert_solves_to(solve, "task,x,u", &[&[0.0, 0.5, -0.5]]);
        directory.write("k.mat", &with_int32[..with_int32.len() - 9]);
        directory.assert_rejected(solve, "truncated");
        directory.write("k.mat", [workspace.clone(), encode("q", 2, 2, b"opaque")].concat());
        directory.assert_rejected(solve, "`q`, which supplies `q`, is not a full numeric array");
        directory.write("k.mat", [workspace, encode("q", 6, 9, &[0; 1 << 16])].concat());
        directory.assert_rejected(solve, "expected at most 8");
    }
}
