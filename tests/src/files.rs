//! Encoders of array files, written from the formats' specifications and independent of the product's readers.

use std::io::{Cursor, Write};

/// A name, a shape, and values in the format's order: row-major for NumPy, and column-major for MATLAB.
pub type Array<'a> = (&'a str, &'a [usize], &'a [f64]);

/// MATLAB 5 data types, and array classes.
const MI_INT8: usize = 1;
const MI_INT32: usize = 5;
const MI_UINT32: usize = 6;
const MI_DOUBLE: usize = 9;
const MI_MATRIX: usize = 14;
const MI_COMPRESSED: usize = 15;
const MX_DOUBLE_CLASS: usize = 6;
const MX_OPAQUE_CLASS: usize = 17;

pub fn encode_doubles(values: &[f64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// A `.npy` file of `data`, whose NumPy type is `dtype`.
pub fn encode_npy(dtype: &str, is_column_major: bool, shape: &[usize], data: &[u8]) -> Vec<u8> {
    let shape: String = shape.iter().map(|length| format!("{length},")).collect();
    let order = if is_column_major { "True" } else { "False" };
    let dictionary = format!("{{'descr': '{dtype}', 'fortran_order': {order}, 'shape': ({shape}), }}");
    let header = format!("{dictionary:117}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

/// A `.npz` file of named `.npy` files.
pub fn zip_npy_files(entries: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        archive.start_file(format!("{name}.npy"), zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

pub fn encode_npz(arrays: &[Array]) -> Vec<u8> {
    let entries: Vec<_> = arrays
        .iter()
        .map(|&(name, shape, values)| (name, encode_npy("<f8", false, shape, &encode_doubles(values))))
        .collect();
    zip_npy_files(&entries)
}

/// A MATLAB 5 file of double matrices.
pub fn encode_matlab(arrays: &[Array], is_compressed: bool) -> Vec<u8> {
    let mut file = [format!("{:116}", "MATLAB 5.0 MAT-file").as_bytes(), &[0; 8], &[0, 1], b"IM"].concat();
    for &(name, shape, values) in arrays {
        file.extend(encode_matlab_variable(
            name,
            shape,
            MX_DOUBLE_CLASS,
            MI_DOUBLE,
            &encode_doubles(values),
            is_compressed,
        ));
    }
    file
}

/// One variable of a MATLAB 5 file, of the array class `class`, with one subelement of `data`.
pub fn encode_matlab_variable(
    name: &str,
    shape: &[usize],
    class: usize,
    data_type: usize,
    data: &[u8],
    is_compressed: bool,
) -> Vec<u8> {
    let subelements = [
        encode_element(MI_UINT32, &encode_words(&[class, 0])),
        if class == MX_OPAQUE_CLASS { Vec::new() } else { encode_element(MI_INT32, &encode_words(shape)) },
        encode_element(MI_INT8, name.as_bytes()),
        encode_element(data_type, data),
    ];
    let matrix = encode_element(MI_MATRIX, &subelements.concat());
    if !is_compressed {
        return matrix;
    }
    let mut encoder = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(&matrix).unwrap();
    let compressed = encoder.finish().unwrap();
    // A compressed element has no padding.
    [encode_words(&[MI_COMPRESSED, compressed.len()]), compressed].concat()
}

fn encode_words(words: &[usize]) -> Vec<u8> {
    words.iter().flat_map(|&word| (word as u32).to_le_bytes()).collect()
}

/// A MATLAB data element: its tag, and `data` padded to eight bytes.
fn encode_element(data_type: usize, data: &[u8]) -> Vec<u8> {
    let mut element = [&encode_words(&[data_type, data.len()]), data].concat();
    element.resize(element.len().next_multiple_of(8), 0);
    element
}
