//! Which committed transactions other sessions cannot see yet.

/// `snapshot` is the text of `pg_current_snapshot()`: `xmin:xmax:running,running`. Its ids have
/// 64 bits and the log's have 32, so they are compared modulo 2³².
pub(super) fn invisible(snapshot: &str, ids: &[u64]) -> Option<Vec<u64>> {
    let narrow = |id: &str| id.parse::<u64>().ok().map(|id| id as u32);
    let mut parts = snapshot.split(':').skip(1);
    let xmax = narrow(parts.next()?)?;
    let running: Vec<u32> =
        parts.next()?.split_terminator(',').map(narrow).collect::<Option<_>>()?;
    let is_hidden = |id: u32| id.wrapping_sub(xmax).cast_signed() >= 0 || running.contains(&id);
    Some(ids.iter().copied().filter(|&id| is_hidden(id as u32)).collect())
}

#[cfg(test)]
mod tests {
    use super::invisible;

    #[test]
    fn running_and_later_transactions_are_invisible() {
        assert_eq!(invisible("10:14:10,12", &[9, 10, 11, 12, 14, 15]).unwrap(), [10, 12, 14, 15]);
    }

    #[test]
    fn ids_wrap_around() {
        let (last, wrapped) = (u64::from(u32::MAX), (1_u64 << 32) + 5);
        assert_eq!(invisible(&format!("{wrapped}:{wrapped}:"), &[last, 4, 5]).unwrap(), [5]);
        assert_eq!(invisible(&format!("{last}:{last}:"), &[last - 1, 4]).unwrap(), [4]);
    }
}
