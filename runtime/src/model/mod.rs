//! Trained models: inference, error estimates and the file format.

mod batch;
mod estimate;
mod file;
mod held_out;
mod hyper;
mod interface;
mod method;
mod network_predictor;
mod output_layer;
mod parameters;
mod predictor;
mod reduced;
mod residual_estimate;
mod trained;

pub use batch::{Batch, BatchOptions, BatchSolver};
pub(crate) use estimate::sample_function_cells;
pub(crate) use held_out::HeldOutResidual;
pub(crate) use hyper::{
    Adaptation, Adapter, DEFAULT_ADAPT_STEP_COUNT, DeltaForm, Embedding, LossAndGradient, POINT_SET_COUNT, PhysicsLoss,
    create_optimiser, draw_random_layers, evaluate_in_batches, get_training_dtype, solve_with_layers,
};
pub use interface::Model;
pub(crate) use interface::ModelKind;
pub use method::Method;
pub(crate) use output_layer::{OutputLayerSolver, evaluate_coefficients, select_per_task};
pub(crate) use parameters::{ModelParameters, NewtonSettings};
pub use predictor::Predictor;
pub(crate) use reduced::{
    Calibration, ErrorBound, Expansion, GRADIENT_TOL_FACTOR, Indicators, KnotRole, LaneStatus, MappedRegion,
    OutputBuffers, OutputModel, OutputRequest, ReducedBasis, ReducedModel, ReducedParameters, ReferenceMap, RowSet,
    SamplePoint, TrainedRange, Workspace, count_channels, locate_variable,
};
pub(crate) use trained::NetworkModel;
