//! The library through its public API. These share one binary, since each further binary costs a link and leaves cores
//! idle while its last test runs.

mod calibration;
mod compile_errors;
mod corners;
mod layers;
mod macros;
mod manual;
mod methods;
mod model_files;
mod newton_settings;
mod operators;
mod outputs;
mod predictor;
mod reduced;
mod reproducibility;
mod settings;
mod solve;
mod support;
mod training;
mod trust;
