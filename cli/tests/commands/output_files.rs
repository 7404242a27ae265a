//! npz, vtu and plots, read back without the product's own code.

use std::collections::HashMap;
use std::io::Read;

use base64::Engine;
use quick_xml::events::Event;

use crate::harness::{TestDirectory, assert_table};

/// Its solution is `x*y + t`, on a square with one corner cut away.
const NOTCHED: &str =
    "domain x in [0, 1], y in [0, 1], t in [0, 1]; region notch: x + y < 1.8; field u; let flux = -grad(u)
    u_t = lap(u) + 1; u = x*y at t = 0; u = x*y + t on boundary; method { grid = [3, 3, 2], tol = 1e-3 }";

fn decode_doubles(bytes: &[u8]) -> Vec<f64> {
    bytes.as_chunks().0.iter().map(|&chunk| f64::from_le_bytes(chunk)).collect()
}

/// The array `name` of `out.npz`.
fn read_npz_array(directory: &TestDirectory, name: &str) -> Vec<f64> {
    let mut archive = zip::ZipArchive::new(std::fs::File::open(directory.path("out.npz")).unwrap()).unwrap();
    let mut bytes = Vec::new();
    archive.by_name(&format!("{name}.npy")).unwrap().read_to_end(&mut bytes).unwrap();
    let (header, data) = bytes[10..].split_at(u16::from_le_bytes([bytes[8], bytes[9]]).into());
    assert!(String::from_utf8_lossy(header).contains("'<f8'"));
    decode_doubles(data)
}

#[derive(Default)]
struct XmlElement {
    attributes: HashMap<String, String>,
    text: String,
}

/// The elements named `tag_name`. Panics unless `xml` is well-formed.
fn find_elements(xml: &str, tag_name: &str) -> Vec<XmlElement> {
    let mut reader = quick_xml::Reader::from_str(xml);
    let mut matches = Vec::new();
    let mut is_inside_match = false;
    loop {
        match reader.read_event().unwrap() {
            Event::Eof => return matches,
            Event::Start(tag) | Event::Empty(tag) if tag.name().as_ref() == tag_name => {
                let mut element = XmlElement::default();
                for attribute in tag.attributes().map(Result::unwrap) {
                    element.attributes.insert(attribute.key.as_ref().to_owned(), attribute.value.to_string());
                }
                matches.push(element);
                is_inside_match = true;
            }
            Event::Text(text) if is_inside_match => matches.last_mut().unwrap().text += text.trim(),
            Event::End(_) => is_inside_match = false,
            _ => {}
        }
    }
}

/// The bytes of each data array, by name.
fn decode_vtu_arrays(xml: &str) -> HashMap<String, Vec<u8>> {
    let mut arrays = HashMap::new();
    for array in find_elements(xml, "DataArray") {
        // The first eight bytes are the length.
        let bytes = base64::engine::general_purpose::STANDARD.decode(&array.text).unwrap();
        arrays.insert(array.attributes["Name"].clone(), bytes[8..].to_vec());
    }
    arrays
}

#[test]
fn derivatives_lets_and_complex_components() {
    let wave = "domain x in [0, 1]; complex field h; h_x = i*h; h = 1 at x = 0";
    let directory = TestDirectory::with_files(&[("wave.pde", wave)]);
    assert_table(
        &directory.run_successfully("solve rod.pde --at mid.csv --also u_xx --also -k*u --also u").stdout,
        "x,u,u_xx,(-k*u)",
        &[&[0.5, 0.25, -2.0, -0.5]],
    );
    let (sin, cos) = 0.5f64.sin_cos();
    assert_table(
        &directory.run_successfully("solve wave.pde --at mid.csv --also h_x --also abs(h)").stdout,
        "x,h.re,h.im,h_x.re,h_x.im,abs(h)",
        &[&[0.5, cos, sin, -sin, cos, 1.0]],
    );
    directory.assert_rejected("solve rod.pde --also w_x", "w_x");
    directory.assert_rejected("solve rod.pde --also integral(u)", "an integral");
}

#[test]
fn npz_holds_a_vector_for_each_column() {
    let directory = TestDirectory::with_files(&[("k.csv", "k\n8\n16\n")]);
    directory.run_successfully("solve rod.pde --tasks k.csv --at mid.csv -o out.npz");
    for (name, expected) in [("task", [0.0, 1.0]), ("x", [0.5, 0.5]), ("u", [1.0, 2.0])] {
        let actual = read_npz_array(&directory, name);
        assert!(
            actual.len() == 2 && actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1e-9)
        );
    }
    assert!(
        directory.run_json("solve rod.pde --tasks k.csv --reference out.npz")["reference_error"].as_f64().unwrap()
            < 1e-12
    );
}

#[test]
fn formula_is_not_a_path_in_an_archive() {
    let directory = TestDirectory::with_files(&[]);
    directory.run_successfully("solve rod.pde --at mid.csv -o out.npz --also u/k");
    assert!((read_npz_array(&directory, "u%2Fk")[0] - 0.125).abs() < 1e-9);
}

/// Its values are spooled in several blocks, and in a file.
#[test]
fn large_npz_keeps_its_rows_aligned() {
    const POINT_COUNT: usize = 250_000;
    let tasks: String = (1..=13).map(|k| format!("{k}\n")).collect();
    let directory = TestDirectory::with_files(&[("k.csv", &format!("k\n{tasks}"))]);
    directory.run_successfully(&format!("solve rod.pde --tasks k.csv --with grid=[{POINT_COUNT}] -o out.npz"));
    let [task, x, u] = ["task", "x", "u"].map(|name| read_npz_array(&directory, name));
    assert_eq!(u.len(), 13 * POINT_COUNT);
    for row in 0..u.len() {
        assert_eq!(task[row], (row / POINT_COUNT) as f64);
        assert!((u[row] - (task[row] + 1.0) * x[row] * (1.0 - x[row]) / 2.0).abs() < 1e-9, "row {row}");
    }
}

#[test]
fn vtu_hexahedron_has_its_corners_in_order() {
    let cube = "domain x in [0, 1], y in [0, 1], z in [0, 1]; field u; lap(u) = 0; u = x on boundary
        method { grid = [2, 2, 2], tol = 1e-2 }";
    let directory = TestDirectory::with_files(&[("cube.pde", cube)]);
    directory.run_successfully("solve cube.pde -o out.vtu");
    let arrays = decode_vtu_arrays(&directory.read_text("out.vtu"));
    let positions = decode_doubles(&arrays["Points"]);
    let corners = arrays["connectivity"].chunks(8).map(|index| &positions[3 * usize::from(index[0])..][..3]);
    // The bottom face counterclockwise, then the top face.
    let expected = [0.0, 1.0].into_iter().flat_map(|z| [[0.0, 0.0, z], [1.0, 0.0, z], [1.0, 1.0, z], [0.0, 1.0, z]]);
    assert!(arrays["types"] == [12] && corners.eq(expected));
}

#[test]
fn vtu_is_a_time_series_of_cells() {
    let directory = TestDirectory::with_files(&[("notched.pde", NOTCHED), ("k.csv", "k\n8\n16\n")]);
    directory.run_successfully("solve notched.pde -o out.vtu --also flux --also if(x<1,u,0)");
    assert_eq!(find_elements(&directory.read_text("out.vtu"), "Piece")[0].attributes["NumberOfPoints"], "16");
    let frames = find_elements(&directory.read_text("out.pvd"), "DataSet");
    assert_eq!(frames.iter().map(|frame| frame.attributes["timestep"].as_str()).collect::<Vec<_>>(), ["0", "1"]);
    let arrays = decode_vtu_arrays(&directory.read_text(&frames[1].attributes["file"]));
    assert!(
        arrays["types"] == [9; 3] && arrays["connectivity"][..32] == [0i64, 3, 4, 1].map(i64::to_le_bytes).concat()
    );
    for ((point, u), flux) in decode_doubles(&arrays["Points"])
        .chunks(3)
        .zip(decode_doubles(&arrays["u"]))
        .zip(decode_doubles(&arrays["flux"]).chunks(3))
    {
        assert!((u - point[0] * point[1] - 1.0).abs() < 1e-6);
        assert!((flux[0] + point[1]).abs() < 1e-6 && (flux[1] + point[0]).abs() < 1e-6 && flux[2] == 0.0);
    }
    assert!(arrays.contains_key("if(x&lt;1,u,0)"));
    directory.assert_rejected("solve rod.pde --tasks k.csv -o out.vtu", "one task");
}

#[test]
fn plots_of_every_kind() {
    let plate = "domain x in [0, 1], y in [0, 2]; field u; lap(u) = 0; u = x on boundary";
    let directory = TestDirectory::with_files(&[
        ("notched.pde", NOTCHED),
        ("plate.pde", plate),
        ("r.csv", "x,y,u\n0.5,1,0.6\n"),
        ("k.csv", "k\n0\n1\n"),
    ]);
    let assert_plot_has_labels = |arguments: &str, expected_labels: &[&str]| {
        directory.run_successfully(&format!("{arguments} --plot p.svg"));
        let labels: Vec<_> =
            find_elements(&directory.read_text("p.svg"), "text").into_iter().map(|element| element.text).collect();
        for expected in expected_labels {
            assert!(labels.iter().any(|label| label == expected), "`{expected}` is not in {labels:?}");
        }
    };
    assert_plot_has_labels("solve rod.pde --tasks k.csv --also if(x<1,u,0)", &["x", "u", "task 0", "task 1"]);
    directory.write("many.csv", format!("k{}", "\n1".repeat(14)));
    assert_plot_has_labels("solve rod.pde --tasks many.csv", &["task 11", "the plot shows only 12 of 14 tasks"]);
    assert_plot_has_labels("solve rod.pde --set k=0", &["x", "0"]);
    assert_plot_has_labels("solve plate.pde --reference r.csv", &["x", "y", "u", "error of u", "2"]);
    assert_plot_has_labels("solve notched.pde", &["u, t = 0", "u, t = 0.5", "u, t = 1"]);
    assert_plot_has_labels("train rod.pde -o m.safetensors --steps 3", &["step", "validation"]);

    directory.run_successfully("solve plate.pde --plot p.png");
    let mut reader = png::Decoder::new(std::io::Cursor::new(directory.read_bytes("p.png"))).read_info().unwrap();
    let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
    let frame = reader.next_frame(&mut pixels).unwrap();
    let width = frame.width as usize;
    let height = frame.height as usize;
    let get_pixel = |column: usize, row: usize| &pixels[3 * (row * width + column)..][..3];
    let is_coloured = |column, row| get_pixel(column, row).iter().any(|&channel| channel != get_pixel(column, row)[0]);
    // The map is the first coloured run of the middle row, and the colour bar is the second.
    let left = (0..width).find(|&column| is_coloured(column, height / 2)).unwrap();
    let map_width = (left..width).take_while(|&column| is_coloured(column, height / 2)).count();
    let map_height = (0..height).filter(|&row| is_coloured(left + map_width / 2, row)).count();
    assert!(map_height.abs_diff(2 * map_width) <= 4 && map_height > height / 2, "{map_width} × {map_height}");
    // The colours run from dark to light as `u` does from left to right.
    let green = [1, 3, 6, 9].map(|tenth| get_pixel(left + tenth * map_width / 10, height / 2)[1]);
    assert!(green.is_sorted() && green[0] < 60 && green[3] > 190, "{green:?}");
    directory.assert_rejected("solve rod.pde --plot p.jpg", "`.png` or `.svg`");
}
