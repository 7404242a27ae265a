//! Where each coefficient lies in a state vector: group by group, first the elements and then the traces.

use std::ops::Range;

use super::WeakProblem;

/// The running sums of a list of sizes.
fn accumulate(sizes: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut sums = vec![0];
    sizes.for_each(|size| sums.push(sums[sums.len() - 1] + size));
    sums
}

#[derive(Clone, Copy)]
struct GroupShape {
    start: usize,
    primary_count: usize,
    multiplier_count: usize,
}

pub(crate) struct GalerkinLayout {
    groups: Vec<GroupShape>,
    /// The functions of one primary, of one multiplier and of one trace, summed over the elements or faces before.
    primary_sums: Vec<usize>,
    multiplier_sums: Vec<usize>,
    trace_sums: Vec<usize>,
    len: usize,
}

impl GalerkinLayout {
    /// `element_sizes` holds the functions of a primary and of a multiplier in each element.
    pub(super) fn new(
        problem: &WeakProblem,
        element_sizes: &[[usize; 2]],
        trace_sizes: impl Iterator<Item = usize>,
    ) -> Self {
        let mut layout = Self {
            groups: Vec::new(),
            primary_sums: accumulate(element_sizes.iter().map(|sizes| sizes[0])),
            multiplier_sums: accumulate(element_sizes.iter().map(|sizes| sizes[1])),
            trace_sums: accumulate(trace_sizes),
            len: 0,
        };
        for (index, group) in problem.groups.iter().enumerate() {
            let primary_count = group.fields.primary_count;
            let multiplier_count = group.fields.components.len() - primary_count;
            layout.groups.push(GroupShape { start: layout.len, primary_count, multiplier_count });
            layout.len = layout.trace_start(index, layout.trace_sums.len() - 1);
        }
        layout
    }

    pub fn len(&self) -> usize {
        self.len
    }

    fn element_start(&self, group: usize, element: usize) -> usize {
        let shape = self.groups[group];
        shape.start
            + shape.primary_count * self.primary_sums[element]
            + shape.multiplier_count * self.multiplier_sums[element]
    }

    fn trace_start(&self, group: usize, face: usize) -> usize {
        self.element_start(group, self.primary_sums.len() - 1)
            + self.groups[group].primary_count * self.trace_sums[face]
    }

    /// All of a group's coefficients in one element.
    pub fn element_block(&self, group: usize, element: usize) -> Range<usize> {
        self.element_start(group, element)..self.element_start(group, element + 1)
    }

    /// The coefficients of one row of a group in one element.
    pub fn element_range(&self, group: usize, row: usize, element: usize) -> Range<usize> {
        let primary_count = self.groups[group].primary_count;
        let [primary_size, multiplier_size] =
            [&self.primary_sums, &self.multiplier_sums].map(|sums| sums[element + 1] - sums[element]);
        let offset =
            |row: usize| row.min(primary_count) * primary_size + row.saturating_sub(primary_count) * multiplier_size;
        let start = self.element_start(group, element);
        start + offset(row)..start + offset(row + 1)
    }

    /// All of a group's coefficients on one face: for each trace of the face, row by row.
    pub fn face_block(&self, group: usize, face: usize) -> Range<usize> {
        self.trace_start(group, face)..self.trace_start(group, face + 1)
    }
}
