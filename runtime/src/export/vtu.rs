//! VTK's XML format for unstructured grids, which ParaView and meshio read.

use std::io::Write;

use base64::Engine;
use quick_xml::Writer;
use quick_xml::events::BytesText;
use raphson_dsl::{MAX_AXES, Point};

use crate::solver::{Quantities, Solution};

/// VTK's vertex, line, quad and hexahedron, by dimension.
const CELL_TYPES: [u8; 4] = [1, 3, 9, 12];
/// A hexahedron's corners in VTK's order, which starts with that of each lower dimension. Bit `k` is the offset in
/// direction `k`.
const CORNER_OFFSETS: [u32; 8] = [0b000, 0b001, 0b011, 0b010, 0b100, 0b101, 0b111, 0b110];

/// The contents of one file.
pub(super) struct Piece<'a> {
    pub solution: &'a Solution,
    pub quantities: &'a Quantities,
    pub points: Vec<Point>,
    /// The axes that become VTK's three directions.
    pub directions: Vec<usize>,
    /// Each point's grid index, if the points form a grid.
    pub grid_indices: Option<Vec<[u32; MAX_AXES]>>,
}

type Xml<'a> = Writer<&'a mut dyn Write>;

pub(super) fn write_document(
    writer: &mut dyn Write,
    type_name: &str,
    write_contents: impl FnOnce(&mut Xml) -> std::io::Result<()>,
) -> std::io::Result<()> {
    writeln!(writer, r#"<?xml version="1.0"?>"#)?;
    let attributes =
        [("type", type_name), ("version", "1.0"), ("byte_order", "LittleEndian"), ("header_type", "UInt64")];
    let mut xml = Writer::new_with_indent(writer, ' ', 1);
    let root = xml.create_element("VTKFile").with_attributes(attributes);
    root.write_inner_content(|xml| xml.create_element(type_name).write_inner_content(write_contents).map(drop))
        .map(drop)
}

/// Writes `bytes` in base64, preceded by their length as a `UInt64`.
fn write_data_array(
    xml: &mut Xml,
    [type_name, name, component_count]: [&str; 3],
    bytes: impl Iterator<Item = u8>,
) -> std::io::Result<()> {
    let mut bytes: Vec<_> = [0; 8].into_iter().chain(bytes).collect();
    let length = (bytes.len() - 8) as u64;
    bytes[..8].copy_from_slice(&length.to_le_bytes());
    // With an explicit count of 1, meshio returns a matrix of one column and not a vector.
    let component_attribute = (component_count != "1").then_some(("NumberOfComponents", component_count));
    let attributes = [("type", type_name), ("Name", name), ("format", "binary")].into_iter().chain(component_attribute);
    let text = base64::engine::general_purpose::STANDARD.encode(bytes);
    xml.create_element("DataArray")
        .with_attributes(attributes)
        .write_text_content(BytesText::from_escaped(text))
        .map(drop)
}

fn write_doubles(
    xml: &mut Xml,
    name: &str,
    component_count: usize,
    values: impl Iterator<Item = f64>,
) -> std::io::Result<()> {
    write_data_array(xml, ["Float64", name, &component_count.to_string()], values.flat_map(f64::to_le_bytes))
}

impl Piece<'_> {
    /// Returns the cell dimension and the connectivity. A cell is omitted if a region excludes one of its corners.
    fn build_cells(&self) -> (usize, Vec<i64>) {
        let Some(grid_indices) = &self.grid_indices else { return (0, (0..self.points.len() as i64).collect()) };
        let find_corner = |mut grid_index: [u32; MAX_AXES], corner: u32| {
            self.directions.iter().enumerate().for_each(|(bit, &axis)| grid_index[axis] += corner >> bit & 1);
            // Grid indices are sorted lexicographically.
            grid_indices.binary_search(&grid_index).ok().map(|index| index as i64)
        };
        let find_cell_corners = |&grid_index| {
            let corners = &CORNER_OFFSETS[..1 << self.directions.len()];
            corners.iter().map(|&corner| find_corner(grid_index, corner)).collect::<Option<Vec<_>>>()
        };
        (self.directions.len(), grid_indices.iter().filter_map(find_cell_corners).flatten().collect())
    }

    /// Writes the quantities, then the coordinates. A vector has three components, as VTK's filters require.
    fn write_point_data(&self, xml: &mut Xml) -> std::io::Result<()> {
        let columns = self.quantities.evaluate_columns(self.solution, &self.points);
        for (index, name) in self.quantities.names().iter().enumerate() {
            match self.quantities.vector_columns.iter().find(|vector| vector.contains(&index)) {
                None => write_doubles(xml, name, 1, columns[index].iter().copied())?,
                Some(vector) if vector.start == index => {
                    let components = &columns[vector.clone()];
                    let get_vector = |row| (0..3).map(move |k| components.get(k).map_or(0.0, |values| values[row]));
                    let values = (0..self.points.len()).flat_map(get_vector);
                    write_doubles(xml, name.strip_suffix(".0").unwrap_or(name), 3, values)?;
                }
                Some(_) => {}
            }
        }
        for (axis, name) in self.solution.task.problem.coordinates().into_iter().enumerate() {
            write_doubles(xml, name, 1, self.points.iter().map(|point| point[axis]))?;
        }
        Ok(())
    }

    pub fn write(&self, writer: &mut dyn Write) -> std::io::Result<()> {
        let (dimension, corners) = self.build_cells();
        let cell_count = corners.len() >> dimension;
        let counts = [self.points.len(), cell_count].map(|count| count.to_string());
        let positions = self
            .points
            .iter()
            .flat_map(|point| (0..3).map(|k| self.directions.get(k).map_or(0.0, |&axis| point[axis])));
        let write_topology = |xml: &mut Xml| {
            write_data_array(
                xml,
                ["Int64", "connectivity", "1"],
                corners.iter().flat_map(|corner| corner.to_le_bytes()),
            )?;
            write_data_array(
                xml,
                ["Int64", "offsets", "1"],
                (1..=cell_count).flat_map(|cell| ((cell << dimension) as i64).to_le_bytes()),
            )?;
            write_data_array(xml, ["UInt8", "types", "1"], std::iter::repeat_n(CELL_TYPES[dimension], cell_count))
        };
        write_document(writer, "UnstructuredGrid", |xml| {
            let piece = xml
                .create_element("Piece")
                .with_attributes([("NumberOfPoints", counts[0].as_str()), ("NumberOfCells", &counts[1])]);
            piece.write_inner_content(|xml| {
                xml.create_element("PointData")
                    .with_attribute(("Scalars", self.quantities.names()[0].as_str()))
                    .write_inner_content(|xml| self.write_point_data(xml))?;
                xml.create_element("Points").write_inner_content(|xml| write_doubles(xml, "Points", 3, positions))?;
                xml.create_element("Cells").write_inner_content(write_topology).map(drop)
            })?;
            Ok(())
        })
    }
}
