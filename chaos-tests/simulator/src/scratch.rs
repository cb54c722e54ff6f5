//! Where a simulated node spills.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use toklat_converge::{Fault, Scratch, ScratchFile};

#[derive(Debug)]
pub struct MemoryScratch;

impl Scratch for MemoryScratch {
    fn create(&self) -> Result<Rc<dyn ScratchFile>, Fault> {
        Ok(Rc::new(MemoryFile::default()))
    }
}

#[derive(Debug, Default)]
struct MemoryFile(RefCell<Vec<u8>>);

impl ScratchFile for MemoryFile {
    fn append(&self, bytes: &[u8]) -> Result<(), Fault> {
        self.0.borrow_mut().extend_from_slice(bytes);
        Ok(())
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Fault> {
        Ok(self.0.borrow()[range.start as usize..range.end as usize].to_vec())
    }
}
