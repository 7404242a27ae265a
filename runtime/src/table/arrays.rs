//! Converts named arrays to a table: either columns of equal length, or values on a grid whose axes are vectors.

use super::columns::{ColumnName, ColumnSelection, Request};
use super::{Contents, check_cell_count};

#[derive(Clone)]
pub(super) struct ArrayHeader {
    pub shape: Vec<usize>,
    /// True for NumPy's default order.
    pub is_row_major: bool,
    pub is_complex: bool,
    /// The machine epsilon of a type that is narrower than `f64`, or else zero.
    pub epsilon: f64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Component {
    Real,
    Imaginary,
}

/// An entry of a file, whose values are read only if it is requested.
pub(super) struct Array<'a> {
    name: ColumnName,
    /// An error is the reason why the entry cannot be a column.
    data: Result<ArrayData<'a>, String>,
}

struct ArrayData<'a> {
    header: ArrayHeader,
    read_values: Box<dyn Fn() -> Result<Vec<f64>, String> + 'a>,
}

impl<'a> Array<'a> {
    pub fn unreadable(name: &str, reason: String) -> Self {
        Self { name: ColumnName { is_numeric: false, ..ColumnName::new(name) }, data: Err(reason) }
    }

    /// One array for real data, or `name.re` and `name.im` for complex data.
    pub fn list_components(
        name: &str,
        header: ArrayHeader,
        read_values: impl Fn(Component) -> Result<Vec<f64>, String> + Clone + 'a,
    ) -> Vec<Self> {
        let create_array = |suffix: &str, component| {
            let read_values = read_values.clone();
            let data = ArrayData { header: header.clone(), read_values: Box::new(move || read_values(component)) };
            Self { name: ColumnName::new(&format!("{name}{suffix}")), data: Ok(data) }
        };
        if header.shape.contains(&0) {
            vec![Self::unreadable(name, "is empty".to_owned())]
        } else if header.is_complex {
            let whole = Self::unreadable(name, format!("is complex; `--map` the name to `{name}.re` or `{name}.im`"));
            vec![whole, create_array(".re", Component::Real), create_array(".im", Component::Imaginary)]
        } else {
            vec![create_array("", Component::Real)]
        }
    }
}

/// A requested column, with the array that supplies it.
struct Column<'a> {
    /// The index into [`Request::names`].
    index: usize,
    name: &'a str,
    array_name: &'a str,
    data: &'a ArrayData<'a>,
    /// Dimensions of length 1 are removed, so a row and a column are both vectors.
    shape: Vec<usize>,
    /// The names that an alias gives to the dimensions of `shape`. May be empty.
    dimension_names: Vec<&'a str>,
}

impl<'a> Column<'a> {
    fn new(index: usize, array: &'a Array, request: &'a Request) -> Result<Self, String> {
        let name = request.names[index];
        let array_name = &array.name.text;
        let data =
            array.data.as_ref().map_err(|reason| format!("`{array_name}`, which supplies `{name}`, {reason}"))?;
        let full_shape = &data.header.shape;
        check_cell_count(full_shape.iter().map(|&length| length as f64).product())?;
        let mut dimension_names: Vec<_> =
            request.find_dimensions(name, &array.name).iter().map(String::as_str).collect();
        if dimension_names.len() == full_shape.len() {
            let pairs = dimension_names.into_iter().zip(full_shape);
            dimension_names = pairs.filter(|&(_, &length)| length != 1).map(|(name, _)| name).collect();
        }
        let shape = full_shape.iter().copied().filter(|&length| length != 1).collect();
        Ok(Self { index, name, array_name, data, shape, dimension_names })
    }

    fn is_vector(&self) -> bool {
        self.shape.len() == 1
    }

    /// For a vector, the dimension that it lies along, and the number of dimensions.
    fn get_orientation(&self) -> (Option<usize>, usize) {
        let full_shape = &self.data.header.shape;
        (full_shape.iter().position(|&length| length != 1), full_shape.len())
    }

    fn describe(&self) -> String {
        format!("`{}` ({})", self.array_name, self.shape.iter().map(usize::to_string).collect::<Vec<_>>().join(" × "))
    }

    fn read_values(&self) -> Result<Vec<f64>, String> {
        let values = (self.data.read_values)()?;
        if values.len() != self.shape.iter().product::<usize>() {
            return Err(format!("it is damaged: {} has {} values; save it again", self.describe(), values.len()));
        }
        if values.iter().any(|value| value.is_infinite()) {
            return Err(format!("`{}` holds a number that is not finite", self.array_name));
        }
        Ok(values)
    }
}

fn compute_strides(shape: &[usize], is_row_major: bool) -> Vec<usize> {
    (0..shape.len()).map(|k| if is_row_major { &shape[k + 1..] } else { &shape[..k] }.iter().product()).collect()
}

/// Broadcasts the requested arrays to a common shape, and returns one row per element of that shape.
pub(super) fn tabulate(arrays: &[Array], request: &Request) -> Result<Contents, String> {
    let array_names: Vec<_> = arrays.iter().map(|array| array.name.clone()).collect();
    let resolution = request.resolve_columns(&array_names).map_err(|message| format!("the file {message}"))?;
    let mut columns = Vec::new();
    for (index, array_index) in resolution.indices.iter().enumerate() {
        columns.extend(array_index.map(|k| Column::new(index, &arrays[k], request)).transpose()?);
    }
    let rank =
        |column: &&Column| (column.shape.len(), column.shape.iter().product::<usize>(), column.dimension_names.len());
    let Some(largest) = columns.iter().max_by_key(rank) else {
        return Err(format!("the file has none of {}", request.names.join(", ")));
    };

    let vectors: Vec<_> = columns.iter().filter(|column| column.is_vector()).collect();
    let mut shape = Vec::new();
    let mut dimension_maps = Vec::<Vec<usize>>::new();
    if largest.is_vector() && are_grid_axes(&vectors, arrays, request)? {
        for column in &columns {
            dimension_maps.push((shape.len()..shape.len() + column.shape.len()).collect());
            shape.extend(&column.shape);
        }
    } else {
        shape = largest.shape.clone();
        for column in &columns {
            dimension_maps.push(match_dimensions(column, largest, &vectors)?);
        }
    }

    let column_count = request.names.len();
    check_cell_count(shape.iter().map(|&length| length as f64).product::<f64>() * column_count as f64)?;
    let values_by_column = columns.iter().map(Column::read_values).collect::<Result<Vec<_>, _>>()?;
    let mut cells = vec![f64::NAN; shape.iter().product::<usize>() * column_count];
    let mut epsilons = vec![0.0; column_count];
    let row_strides = compute_strides(&shape, true);
    for ((column, values), dimension_map) in columns.iter().zip(values_by_column).zip(dimension_maps) {
        epsilons[column.index] = column.data.header.epsilon;
        let strides = compute_strides(&column.shape, column.data.header.is_row_major);
        for (row, cell) in cells.iter_mut().skip(column.index).step_by(column_count).enumerate() {
            let dimensions = dimension_map.iter().zip(&strides);
            let offset: usize = dimensions.map(|(&k, stride)| row / row_strides[k] % shape[k] * stride).sum();
            *cell = values[offset];
        }
    }
    Ok(Contents { resolution, cells, line_numbers: Vec::new(), epsilons })
}

/// Whether each of several `vectors` lies along a dimension of its own, as those of a sparse `meshgrid` do.
fn form_sparse_grid(vectors: &[&Column]) -> bool {
    let orientations: Vec<_> = vectors.iter().map(|vector| vector.get_orientation()).collect();
    let is_distinct = |k: usize| !orientations[..k].contains(&orientations[k]);
    vectors.len() > 1 && (0..vectors.len()).all(|k| is_distinct(k) && orientations[k].1 == orientations[0].1)
}

/// Whether `vectors` are the axes of a grid and not columns, where no requested array has several dimensions.
fn are_grid_axes(vectors: &[&Column], arrays: &[Array], request: &Request) -> Result<bool, String> {
    // In MATLAB every vector is a row or a column, so that alone says nothing.
    let is_sparse_grid = form_sparse_grid(vectors) && vectors.iter().all(|vector| vector.data.header.is_row_major);
    if request.selection != ColumnSelection::Coordinates {
        return Ok(is_sparse_grid && request.selection == ColumnSelection::Any);
    }
    let length = vectors[0].shape[0];
    if is_sparse_grid || vectors.len() == 1 || vectors.iter().any(|vector| vector.shape[0] != length) {
        return Ok(true);
    }
    // Vectors of one length are axes if the file has values on their grid.
    let spans_grid =
        |data: &ArrayData| data.header.shape.iter().filter(|&&other| other == length).count() >= vectors.len();
    let on_grid: Vec<_> = arrays.iter().filter(|array| array.data.as_ref().is_ok_and(spans_grid)).collect();
    match on_grid.first() {
        None => Ok(false),
        Some(_) if on_grid.iter().any(|array| request.is_known(&array.name)) => Ok(true),
        Some(array) => Err(format!(
            "{} may be columns, or the axes of the grid of `{}`; `--map` a field to that array, or remove it",
            vectors.iter().map(|vector| vector.describe()).collect::<Vec<_>>().join(" and "),
            array.name.text
        )),
    }
}

/// Maps each dimension of `column` to one of `largest`: by the names in an alias, by length, or by orientation.
fn match_dimensions(column: &Column, largest: &Column, vectors: &[&Column]) -> Result<Vec<usize>, String> {
    let shape = &largest.shape;
    let is_axis = column.is_vector() && column.dimension_names.is_empty();
    let dimension_names = if is_axis { &[column.name][..] } else { &column.dimension_names };
    let find_by_name = |name| largest.dimension_names.iter().position(|other| other == name);
    if let Some(dimension_map) = dimension_names.iter().map(find_by_name).collect::<Option<Vec<_>>>()
        && (!dimension_map.is_empty() || column.shape.is_empty())
    {
        if dimension_map.iter().map(|&k| shape.get(k)).eq(column.shape.iter().map(Some)) {
            return Ok(dimension_map);
        }
        return Err(format!(
            "{} does not fit the dimensions that `--map` gives {}",
            column.describe(),
            largest.describe()
        ));
    }
    if column.shape == *shape {
        return Ok((0..shape.len()).collect());
    }
    let count_in = |shape: &[usize], length| shape.iter().filter(|&other| other == length).count();
    if column.shape.iter().any(|length| count_in(&column.shape, length) > count_in(shape, length)) {
        return Err(format!("the sizes of {} and {} do not match", column.describe(), largest.describe()));
    }
    if column.shape.iter().all(|length| count_in(shape, length) == 1) {
        return Ok(column.shape.iter().filter_map(|length| shape.iter().position(|other| other == length)).collect());
    }
    let full_shape = &largest.data.header.shape;
    if let (Some(dimension), dimension_count) = column.get_orientation()
        && column.is_vector()
        && largest.dimension_names.is_empty()
        && form_sparse_grid(vectors)
        && dimension_count == full_shape.len()
        && full_shape[dimension] == column.shape[0]
    {
        return Ok(vec![full_shape[..dimension].iter().filter(|&&length| length != 1).count()]);
    }
    Err(format!(
        "{} has dimensions of equal length, so either could be `{}`; name them in order, as in `--map '{}={}[{}]'`",
        largest.describe(),
        column.name,
        largest.name,
        largest.array_name,
        vectors.iter().map(|vector| vector.name).collect::<Vec<_>>().join(",")
    ))
}
