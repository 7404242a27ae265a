//! Lists the arrays of an npz file. Only those that are requested are decompressed beyond their header.

use std::io::{self, BufReader, Cursor, Read};

use nalgebra::Complex;
use npyz::half::f16;
use npyz::{DType, NpyFile, NpyHeader, Order, TypeChar};
use zip::ZipArchive;

use super::arrays::{Array, ArrayHeader, Component};

type Archive<'a> = ZipArchive<Cursor<&'a [u8]>>;

/// The limit of version 1 of the format, whose headers suffice for every numeric array.
const MAX_HEADER_BYTES: usize = 1 << 16;

fn describe_damage(cause: impl std::fmt::Display) -> String {
    format!("it is damaged, or is no npz file ({cause}); save it again with `numpy.savez`")
}

pub(super) fn list_arrays(bytes: &[u8]) -> Result<Vec<Array<'_>>, String> {
    let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(describe_damage)?;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).map_err(describe_damage)?;
        let file_name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let Some(name) = npyz::npz::array_name_from_file_name(&file_name) else { continue };
        let mut prefix = Vec::new();
        entry.by_ref().take(MAX_HEADER_BYTES as u64).read_to_end(&mut prefix).map_err(describe_damage)?;
        drop(entry);
        let archive = archive.clone();
        match parse_header(&prefix) {
            Ok(header) => arrays.extend(Array::list_components(name, header, move |component| {
                read_values(archive.clone(), index, component).map_err(describe_damage)
            })),
            Err(reason) => arrays.push(Array::unreadable(name, reason)),
        }
    }
    Ok(arrays)
}

/// An error is the reason why the array cannot be read.
fn parse_header(prefix: &[u8]) -> Result<ArrayHeader, String> {
    let header = NpyHeader::from_reader(prefix).map_err(|cause| format!("has an invalid header ({cause})"))?;
    let unsupported_type = || format!("has the type {}; save it as `float64`", header.dtype().descr());
    let DType::Plain(number_type) = header.dtype() else { return Err(unsupported_type()) };
    let epsilon = match (number_type.type_char(), number_type.size_field()) {
        (TypeChar::Float, 2) => f16::EPSILON.into(),
        (TypeChar::Float, 4) | (TypeChar::Complex, 8) => f32::EPSILON.into(),
        (TypeChar::Float, 8) | (TypeChar::Complex, 16) | (TypeChar::Int | TypeChar::Uint, _) => 0.0,
        _ => return Err(unsupported_type()),
    };
    Ok(ArrayHeader {
        shape: header.shape().iter().map(|&length| length as usize).collect(),
        is_row_major: header.order() == Order::C,
        is_complex: number_type.type_char() == TypeChar::Complex,
        epsilon,
    })
}

fn read_values(mut archive: Archive, index: usize, component: Component) -> io::Result<Vec<f64>> {
    let mut entry = BufReader::new(archive.by_index(index)?);
    let values = decode_values(NpyFile::new(&mut entry)?, component)?;
    // The checksum is verified at the end of the entry.
    if entry.read(&mut [0])? > 0 {
        return Err(io::Error::other("an array is longer than its shape"));
    }
    Ok(values)
}

fn decode_values(mut file: NpyFile<impl Read>, component: Component) -> io::Result<Vec<f64>> {
    macro_rules! try_types {
        ($($number:ty),*; $value:ident => $convert:expr) => {$(
            file = match file.try_data::<$number>() {
                Ok(reader) => return reader.map(|value| value.map(|$value| $convert)).collect(),
                Err(file) => file,
            };
        )*};
    }
    try_types!(f64, f32, f16, i32, i16, i8, u32, u16, u8; value => Into::<f64>::into(value));
    try_types!(i64, u64; value => value as f64);
    try_types!(Complex<f64>, Complex<f32>; value => {
        Into::<f64>::into(if component == Component::Real { value.re } else { value.im })
    });
    Err(io::Error::other(format!("an array has the type {}", file.dtype().descr())))
}
