//! What Linux says of the hardware and of a node's process.

use std::fs;
use std::time::Instant;

use toklat_chaos_tests::Node;

/// The unit of times in /proc.
const TICKS_PER_SECOND: f64 = 100.0;

pub fn describe() -> String {
    let cores = std::thread::available_parallelism().expect("Linux counts its cores");
    let model = field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    let memory = mebibytes("/proc/meminfo", "MemTotal").expect("Linux counts its memory") / 1024.0;
    let (kernel, load) = (read("/proc/sys/kernel/osrelease"), read("/proc/loadavg"));
    format!(
        "{cores} cores ({model}), {memory:.0} GiB, Linux {}; load {}; data in {}",
        kernel.trim(),
        load.split(' ').next().unwrap_or_default(),
        std::env::temp_dir().display()
    )
}

pub fn resident_mebibytes(node: &Node) -> f64 {
    memory(node, "VmRSS")
}

/// Since the node last started.
pub fn peak_mebibytes(node: &Node) -> f64 {
    memory(node, "VmHWM")
}

pub fn assert_alive(node: &Node) {
    resident_mebibytes(node);
}

/// Runs `work`. Also returns the percentage of one core that the busiest node took meanwhile.
pub fn with_cpu_share<T>(nodes: &[Node], work: impl FnOnce() -> T) -> (T, f64) {
    let (start, before) = (Instant::now(), nodes.iter().map(cpu_seconds).collect::<Vec<_>>());
    let result = work();
    let spent = nodes.iter().zip(before).map(|(node, before)| cpu_seconds(node) - before);
    (result, 100.0 * spent.fold(0.0, f64::max) / start.elapsed().as_secs_f64())
}

fn cpu_seconds(node: &Node) -> f64 {
    let stat = read(&format!("/proc/{}/stat", node.id()));
    let (_, after_name) = stat.rsplit_once(") ").expect("the program's name in brackets");
    let user_and_system = after_name.split(' ').skip(11).take(2);
    let ticks: f64 = user_and_system.map(|ticks| ticks.parse::<f64>().expect("ticks")).sum();
    ticks / TICKS_PER_SECOND
}

fn memory(node: &Node, key: &str) -> f64 {
    mebibytes(&format!("/proc/{}/status", node.id()), key)
        .unwrap_or_else(|| panic!("node {} has ended", node.name))
}

fn mebibytes(file: &str, key: &str) -> Option<f64> {
    Some(field(file, key)?.strip_suffix(" kB")?.parse::<f64>().ok()? / 1024.0)
}

fn field(file: &str, key: &str) -> Option<String> {
    read(file).lines().find_map(|line| {
        let (name, value) = line.split_once(':')?;
        (name.trim() == key).then(|| value.trim().to_owned())
    })
}

fn read(file: &str) -> String {
    fs::read_to_string(file).unwrap_or_else(|error| panic!("{file}: {error}"))
}
