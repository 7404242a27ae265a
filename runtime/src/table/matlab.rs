//! Lists the variables of a MATLAB 5 file, by MathWorks' "MAT-File Format".
//!
//! Each variable is one length-prefixed element, so structs, strings and objects are skipped after their name. The
//! existing crates parse every variable, fail on some classes, and decompress without a limit.

use std::io::{self, BufReader, Read};

use super::arrays::{Array, ArrayHeader, Component};

const FILE_HEADER_BYTES: usize = 128;
/// The limit on a variable's flags, dimensions and name.
const MAX_METADATA_BYTES: usize = 4096;

// Data types.
const MI_MATRIX: u32 = 14;
const MI_COMPRESSED: u32 = 15;

// Array classes, and the flag beside them.
const NUMERIC_CLASSES: std::ops::RangeInclusive<u32> = 6..=15;
const SINGLE_CLASS: u32 = 7;
/// Strings, tables and other objects, which have no dimensions.
const OPAQUE_CLASS: u32 = 17;
const COMPLEX_FLAG: u32 = 0x800;

fn describe_damage(cause: io::Error) -> String {
    format!("it is damaged, or is no MATLAB 5 file ({cause}); save it again with `save(..., '-v7')`")
}

pub(super) fn list_arrays(bytes: &[u8]) -> Result<Vec<Array<'_>>, String> {
    if bytes.starts_with(b"MATLAB 7.3") {
        return Err("MATLAB's format 7.3 is not read; save it with `save(..., '-v7')`".to_owned());
    }
    let mut arrays = Vec::new();
    for variable in split_variables(bytes).map_err(describe_damage)? {
        let (name, header) = variable.open().and_then(|mut reader| reader.read_metadata()).map_err(describe_damage)?;
        match header {
            // The unnamed variable holds the data of the objects.
            _ if name.is_empty() => {}
            Some(header) => {
                let read_values = move |component| variable.read_values(component).map_err(describe_damage);
                arrays.extend(Array::list_components(&name, header, read_values));
            }
            None => arrays.push(Array::unreadable(&name, "is not a full numeric array; save it as one".to_owned())),
        }
    }
    Ok(arrays)
}

fn split_variables(bytes: &[u8]) -> io::Result<Vec<Variable<'_>>> {
    let (is_big_endian, mut rest) = match bytes.split_at_checked(FILE_HEADER_BYTES) {
        Some(([.., 0, 1, b'I', b'M'], rest)) => (false, rest),
        Some(([.., 1, 0, b'M', b'I'], rest)) => (true, rest),
        _ => return Err(io::Error::other("the header is invalid")),
    };
    let mut variables = Vec::new();
    while !rest.is_empty() {
        let mut reader = ElementReader { input: &mut rest, is_big_endian };
        let data_type = reader.read_word()?;
        let byte_count = reader.read_word()? as usize;
        let bytes = rest.split_off(..byte_count).ok_or_else(|| io::Error::other("the last variable is truncated"))?;
        if ![MI_MATRIX, MI_COMPRESSED].contains(&data_type) {
            return Err(io::Error::other(format!("a variable has the data type {data_type}")));
        }
        variables.push(Variable { bytes, is_compressed: data_type == MI_COMPRESSED, is_big_endian });
    }
    Ok(variables)
}

/// The data of a top-level element.
#[derive(Clone, Copy)]
struct Variable<'a> {
    bytes: &'a [u8],
    is_compressed: bool,
    is_big_endian: bool,
}

impl<'a> Variable<'a> {
    /// A reader of the matrix's subelements.
    fn open(self) -> io::Result<ElementReader<Box<dyn Read + 'a>>> {
        let mut input: Box<dyn Read> = Box::new(self.bytes);
        if self.is_compressed {
            input = Box::new(BufReader::new(flate2::bufread::ZlibDecoder::new(self.bytes)));
            // The tag of the matrix.
            input.read_exact(&mut [0; 8])?;
        }
        Ok(ElementReader { input, is_big_endian: self.is_big_endian })
    }

    fn read_values(self, component: Component) -> io::Result<Vec<f64>> {
        let mut reader = self.open()?;
        let (_, header) = reader.read_metadata()?;
        let header = header.expect("only numeric variables are read");
        let max_bytes = header.shape.iter().product::<usize>() * size_of::<f64>();
        let real = reader.read_element(max_bytes)?;
        let imaginary = header.is_complex.then(|| reader.read_element(max_bytes)).transpose()?;
        // The checksum is verified at the end of the stream.
        io::copy(&mut reader.input.take(MAX_METADATA_BYTES as u64), &mut io::sink())?;
        imaginary.filter(|_| component == Component::Imaginary).unwrap_or(real).decode_numbers()
    }
}

struct Element {
    data_type: u32,
    bytes: Vec<u8>,
    is_big_endian: bool,
}

impl Element {
    /// The data type may be narrower than the array's class, as for a `double` array of small integers.
    fn decode_numbers(&self) -> io::Result<Vec<f64>> {
        macro_rules! decode {
            ($number:ty) => {{
                let from_bytes = if self.is_big_endian { <$number>::from_be_bytes } else { <$number>::from_le_bytes };
                self.bytes.as_chunks().0.iter().map(|&chunk| from_bytes(chunk) as f64).collect()
            }};
        }
        Ok(match self.data_type {
            1 => decode!(i8),
            2 => decode!(u8),
            3 => decode!(i16),
            4 => decode!(u16),
            5 => decode!(i32),
            6 => decode!(u32),
            7 => decode!(f32),
            9 => decode!(f64),
            12 => decode!(i64),
            13 => decode!(u64),
            other => return Err(io::Error::other(format!("numbers have the data type {other}"))),
        })
    }
}

struct ElementReader<R> {
    input: R,
    is_big_endian: bool,
}

impl<R: Read> ElementReader<R> {
    fn read_word(&mut self) -> io::Result<u32> {
        let mut bytes = [0; 4];
        self.input.read_exact(&mut bytes)?;
        Ok(if self.is_big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) })
    }

    fn read_element(&mut self, max_bytes: usize) -> io::Result<Element> {
        // An element of up to four bytes may have its length in the upper half of the first word.
        let word = self.read_word()?;
        let is_small = word >> 16 != 0;
        let byte_count = if is_small { word >> 16 } else { self.read_word()? } as usize;
        if byte_count > max_bytes {
            return Err(io::Error::other(format!("an element has {byte_count} bytes, expected at most {max_bytes}")));
        }
        let padded_count = if is_small { 4 } else { byte_count.next_multiple_of(8) };
        let mut bytes = Vec::new();
        self.input.by_ref().take(padded_count as u64).read_to_end(&mut bytes)?;
        if bytes.len() < byte_count {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        bytes.truncate(byte_count);
        Ok(Element { data_type: word & 0xffff, bytes, is_big_endian: self.is_big_endian })
    }

    /// Returns a matrix's name, and its header if it is numeric.
    fn read_metadata(&mut self) -> io::Result<(String, Option<ArrayHeader>)> {
        let flags = self.read_element(MAX_METADATA_BYTES)?.decode_numbers()?.first().map_or(0, |&flags| flags as u32);
        let class = flags & 0xff;
        let dimensions =
            if class == OPAQUE_CLASS { Vec::new() } else { self.read_element(MAX_METADATA_BYTES)?.decode_numbers()? };
        let name = String::from_utf8_lossy(&self.read_element(MAX_METADATA_BYTES)?.bytes).into_owned();
        let header = NUMERIC_CLASSES.contains(&class).then(|| ArrayHeader {
            shape: dimensions.into_iter().map(|length| length as usize).collect(),
            is_row_major: false,
            is_complex: flags & COMPLEX_FLAG != 0,
            epsilon: if class == SINGLE_CLASS { f32::EPSILON.into() } else { 0.0 },
        });
        Ok((name, header))
    }
}
