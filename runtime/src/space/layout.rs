//! The numbering of the degrees of freedom.

use std::ops::Range;

/// The order of a coefficient vector: the fields as `[patches, components, functions]`, then the unknowns, then the
/// integrals as `[integrals, slabs, functions]`.
///
/// Components, unknowns and integrals are the *quantities*, indexed in that order. Each has its own scale.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct DofLayout {
    pub patch_count: usize,
    pub component_count: usize,
    pub function_count: usize,
    pub unknown_count: usize,
    pub integral_count: usize,
    /// In each slab, an integral is a polynomial in time with this many coefficients.
    pub integral_function_count: usize,
    /// The length of [`Mesh::slabs`](crate::mesh::Mesh::slabs).
    pub slab_count: usize,
}

impl DofLayout {
    pub fn component_offset(&self, patch: usize, component: usize) -> usize {
        (patch * self.component_count + component) * self.function_count
    }

    /// The coefficients of all components on `patch`.
    pub fn patch_columns(&self, patch: usize) -> Range<usize> {
        self.component_offset(patch, 0)..self.component_offset(patch + 1, 0)
    }

    pub fn unknown_offset(&self, index: usize) -> usize {
        self.component_offset(self.patch_count, 0) + index
    }

    pub fn integral_offset(&self, index: usize, slab: usize) -> usize {
        self.unknown_offset(self.unknown_count) + (index * self.slab_count + slab) * self.integral_function_count
    }

    pub fn len(&self) -> usize {
        self.integral_offset(self.integral_count, 0)
    }

    pub fn quantity_count(&self) -> usize {
        self.component_count + self.unknown_count + self.integral_count
    }

    /// The quantity that the coefficient in `column` belongs to.
    pub fn quantity(&self, column: usize) -> usize {
        let first_unknown = self.unknown_offset(0);
        let first_integral = self.integral_offset(0, 0);
        if column < first_unknown {
            column / self.function_count % self.component_count
        } else if column < first_integral {
            self.component_count + column - first_unknown
        } else {
            let integral = (column - first_integral) / (self.slab_count * self.integral_function_count);
            self.component_count + self.unknown_count + integral
        }
    }
}
