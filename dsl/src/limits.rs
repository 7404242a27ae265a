//! The sizes past which a problem is rejected. Each is far above real use; `docs/language.md` lists them.

/// Bytes of source text.
pub const MAX_SOURCE_BYTES: usize = 4 << 20;
/// Brackets inside one another, powers in one chain, and subscripts on one name.
pub const MAX_NESTING_DEPTH: usize = 100;
/// Levels of expression open at once, through calls of `fn`s.
pub const MAX_EXPANSION_DEPTH: usize = 500;
/// Steps of symbolic work: terms built, visited or differentiated.
pub const MAX_WORK_STEPS: usize = 8_000_000;
/// Order of a field's derivative along one coordinate.
pub const MAX_DERIVATIVE_ORDER: u8 = 16;
/// Real fields, and separately equations. A complex one counts twice.
pub const MAX_FIELD_COUNT: usize = 1000;
/// Regions.
pub const MAX_REGION_COUNT: usize = 200;
/// Diagnostics reported in one run.
pub const MAX_DIAGNOSTIC_COUNT: usize = 20;
