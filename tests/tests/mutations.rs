//! Seeded mutations of every input format. Each is accepted or rejected: none panics, hangs or takes unbounded memory.
//!
//! These tests have their own binary, since they replace the global allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use raphson::{Family, Method, Model, Pde, Points, Problem, Reference, TrainOptions};
use raphson_tests::files::{Array, encode_doubles, encode_matlab, encode_npy, encode_npz, zip_npy_files};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use sha2::{Digest, Sha256};

const CASE_COUNT: usize = 10_000;
/// A case takes milliseconds, so only a hang reaches this.
const CASE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ALLOCATED_BYTES: usize = 1 << 30;

struct LimitedAllocator {
    allocated_bytes: AtomicUsize,
}

#[global_allocator]
static ALLOCATOR: LimitedAllocator = LimitedAllocator { allocated_bytes: AtomicUsize::new(0) };

// SAFETY: every request is forwarded to the system's allocator, or fails.
unsafe impl GlobalAlloc for LimitedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let previous_bytes = self.allocated_bytes.fetch_add(layout.size(), Ordering::Relaxed);
        if previous_bytes.saturating_add(layout.size()) > MAX_ALLOCATED_BYTES {
            return std::ptr::null_mut();
        }
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.allocated_bytes.fetch_sub(layout.size(), Ordering::Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Up to three times, deletes, corrupts, repeats or overwrites a short range of `bytes`, or truncates them.
fn mutate_bytes(bytes: &[u8], rng: &mut ChaCha8Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..rng.random_range(1..4) {
        let start = rng.random_range(0..=bytes.len());
        let end = bytes.len().min(start + rng.random_range(0..12));
        let source_offset = rng.random_range(0..=bytes.len());
        let replacement: Vec<u8> = match rng.random_range(0..7) {
            0 => Vec::new(),
            1 => bytes[start..end].iter().map(|byte| byte ^ (1 << rng.random_range(0..8))).collect(),
            2 => vec![[0, 0x7f, 0xff, b'9'][rng.random_range(0..4)]; end - start],
            3 => bytes[start..end].repeat(rng.random_range(2..40)),
            4 => bytes[source_offset..].iter().copied().take(end - start).collect(),
            5 => bytes[source_offset..].iter().copied().take(30).collect(),
            _ => return bytes[..start].to_vec(),
        };
        bytes.splice(start..end, replacement);
    }
    bytes
}

/// Runs `run_case` on every seed. It returns whether its input was accepted, and both results must occur.
fn fuzz(run_case: impl Fn(usize, &mut ChaCha8Rng) -> bool + Send + 'static) {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        (0..CASE_COUNT).try_for_each(|seed| sender.send(run_case(seed, &mut ChaCha8Rng::seed_from_u64(seed as u64))))
    });
    let mut accepted_count = 0;
    for seed in 0..CASE_COUNT {
        let is_accepted = receiver.recv_timeout(CASE_TIMEOUT).unwrap_or_else(|cause| panic!("seed {seed}: {cause}"));
        accepted_count += usize::from(is_accepted);
    }
    assert!((10..CASE_COUNT - 10).contains(&accepted_count), "{accepted_count} of {CASE_COUNT} cases were accepted");
}

#[test]
fn problems() {
    let sources = [
        include_str!("../../equations/maxwell.pde"),
        include_str!("../../equations/cdr.pde"),
        include_str!("../../equations/cavity.pde"),
    ];
    fuzz(move |seed, rng| {
        let bytes = mutate_bytes(sources[seed % sources.len()].as_bytes(), rng);
        Problem::parse(&String::from_utf8_lossy(&bytes)).is_ok()
    });
}

/// Passes each file from `generate_file` to every reader of tables.
fn fuzz_table_readers(extension: &'static str, generate_file: fn(usize, &mut ChaCha8Rng) -> Vec<u8>) {
    let source = "domain x in [0, 1], t in [0, 1]; field u; param k = 1; input u0(x) = 0
        u_t = k*u_xx; u = u0 at t = 0; periodic x";
    let task = Problem::parse(source).unwrap().with_alias("u0=t").unwrap().task();
    let directory = tempfile::tempdir().unwrap();
    fuzz(move |seed, rng| {
        let path = directory.path().join("table").with_extension(extension);
        std::fs::write(&path, generate_file(seed, rng)).unwrap();
        let tasks = std::slice::from_ref(&task);
        let other_results = [
            Points::read(&path, tasks).is_ok(),
            task.each_row(&path).is_ok(),
            task.clone().with_table("u0", &path).is_ok(),
        ];
        Reference::read(&path, tasks).is_ok()
            && (task.labelled_by(&path, None).is_ok() || other_results.contains(&true))
    });
}

const GRID: [Array; 3] = [("x", &[1, 3], &[0.0, 0.5, 1.0]), ("t", &[2, 1], &[0.0, 1.0]), ("u", &[3, 2], &[1.0; 6])];

#[test]
fn text_tables() {
    const TABLES: [&str; 3] = [
        "x,t,u,k\n0,0,1,1\n0.5,1,2e-1,1\n",
        "A title\r\nX;\"t\";u\r\n0,5;1;2\r\n;;\r\n1;0,25;3\r\n",
        "% x (m)  t  u\n0.1  0.2  3\n1 1 1\n",
    ];
    fuzz_table_readers("csv", |seed, rng| mutate_bytes(TABLES[seed % TABLES.len()].as_bytes(), rng));
}

#[test]
fn npz_tables() {
    // Each entry has a checksum, so half the cases mutate an entry before it is archived.
    fuzz_table_readers("npz", |seed, rng| {
        let mut entries =
            GRID.map(|(name, shape, values)| (name, encode_npy("<f8", false, shape, &encode_doubles(values))));
        let (_, entry) = &mut entries[seed % 3];
        *entry = mutate_bytes(entry, rng);
        if seed % 2 == 0 { mutate_bytes(&encode_npz(&GRID), rng) } else { zip_npy_files(&entries) }
    });
}

#[test]
fn matlab_tables() {
    fuzz_table_readers("mat", |seed, rng| mutate_bytes(&encode_matlab(&GRID, seed % 4 == 0), rng));
}

struct Tensor {
    shape: Vec<usize>,
    data: Vec<u8>,
}

/// Mutates one tensor of a model file and recomputes the checksum, so that the mutation reaches the loader's checks.
fn mutate_tensor(model_bytes: &[u8], rng: &mut ChaCha8Rng) -> Vec<u8> {
    const SPECIAL_VALUES: [f64; 8] = [0.0, -1.0, 1.0, 3.0, 1e-300, 1e300, 999.0, f64::NAN];
    let mut tensors = BTreeMap::new();
    for (name, view) in SafeTensors::deserialize(model_bytes).unwrap().tensors() {
        tensors.insert(name, Tensor { shape: view.shape().to_vec(), data: view.data().to_vec() });
    }
    let name = tensors.keys().nth(rng.random_range(0..tensors.len())).unwrap().clone();
    let Tensor { shape, data } = tensors.get_mut(&name).unwrap();
    match rng.random_range(0..8) {
        0 => drop(tensors.remove(&name)),
        1 => shape.reverse(),
        2 => {
            let dimension = rng.random_range(0..shape.len());
            shape[dimension] = rng.random_range(0..shape[dimension] + 3);
            data.resize(8 * shape.iter().product::<usize>(), 0);
        }
        _ if data.is_empty() => {}
        _ => {
            let offset = 8 * rng.random_range(0..data.len() / 8);
            let value = SPECIAL_VALUES[rng.random_range(0..SPECIAL_VALUES.len())];
            data[offset..offset + 8].copy_from_slice(&value.to_le_bytes());
        }
    }

    let mut hasher = Sha256::new();
    let mut views = Vec::new();
    for (name, Tensor { shape, data }) in &tensors {
        hasher.update(format!("{name}{shape:?}"));
        hasher.update(data);
        views.push((name, TensorView::new(Dtype::F64, shape.clone(), data).unwrap()));
    }
    let (_, metadata) = SafeTensors::read_metadata(model_bytes).unwrap();
    let mut header: serde_json::Value = metadata.metadata().as_ref().unwrap()["raphson"].parse().unwrap();
    header["sha256"] = hex::encode(hasher.finalize()).into();
    safetensors::serialize(views, Some(HashMap::from([("raphson".to_owned(), header.to_string())]))).unwrap()
}

#[test]
fn models() {
    let source = "domain x in [0, 1]; field u; param k = 2 in [1, 3]; u_xx = k*u^2; u = 1 on boundary
        method { width = 5, depth = 2, pinn_width = 4, pinn_depth = 2, pinn_points = 30, hyper_widths = 3, train_tasks = 2 }";
    let problem = Problem::parse(source).unwrap();
    let model_files = [Method::Newton, Method::Pihlora, Method::Reduced].map(|method| {
        let options = TrainOptions { method, steps: Some(4), ..Default::default() };
        raphson::train_with(&Family::new(&problem), options).unwrap().model.to_bytes()
    });
    let midpoint = Points::new(&problem, [[0.5]]).unwrap();
    fuzz(move |seed, rng| {
        let original = &model_files[seed / 4 % model_files.len()];
        let bytes = if seed % 4 < 3 { mutate_tensor(original, rng) } else { mutate_bytes(original, rng) };
        let model = Model::from_bytes(&bytes, &problem);
        model.and_then(|model| model.predictor(&problem, &midpoint)?.predict(&problem)).is_ok()
    });
}
