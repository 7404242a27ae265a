//! The process's peak resident memory. Only Linux reports it.

pub fn reset_peak() {
    let _ = std::fs::write("/proc/self/clear_refs", "5");
}

pub fn read_peak_mebibytes() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes: f64 = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1)?.parse().ok()?;
    Some(kibibytes / 1024.0)
}
