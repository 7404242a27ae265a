//! A compiled problem, the tasks of its family, their input functions, and points in their domains.

mod compiled;
mod data;
mod distance;
mod input_functions;
mod input_identity;
mod packed;
mod points;
mod task;
mod task_list;

pub(crate) use compiled::Origin;
pub use compiled::Problem;
pub(crate) use data::ObservationData;
pub(crate) use distance::{sort_by_distance, spans_decades};
pub(crate) use input_functions::FourierSeries;
pub(crate) use packed::PackedInputs;
pub use points::Points;
pub(crate) use points::{MAX_BOUNDARY_TOLERANCE, check_point_in_domain};
pub(crate) use task::InputValue;
pub use task::{Pde, Task};
pub use task_list::TaskList;
