//! Bases, and the discrete functions that they span.

mod basis;
mod function;
mod layout;
mod legendre;
mod local;
mod network;
mod projector;
mod serialized;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use basis::Basis;
pub(crate) use function::{DiscreteFunction, TimeSlab};
pub(crate) use layout::DofLayout;
pub(crate) use legendre::LegendreBasis;
pub(crate) use local::{LocalBasis, MAX_LOCAL_DEGREE, get_legendre_basis};
pub(crate) use projector::Projector;
pub(crate) use serialized::SerializedFunction;
pub(crate) use table::{BasisTable, TableTerm, add_table_terms};
