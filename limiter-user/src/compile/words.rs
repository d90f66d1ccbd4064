//! The flat arrays that tries and the classifier are compiled into.

/// A stretch of an array. Its indexes are those of the whole array.
#[derive(Clone, Debug)]
pub struct Words {
    pub start: u32,
    pub words: Vec<u64>,
}

impl Default for Words {
    /// Makes an array whose word 0 is taken, so that an index of zero can mean "none".
    fn default() -> Self {
        Self { start: 0, words: vec![0] }
    }
}

impl Words {
    /// Gives the index of the next word to be added.
    pub fn end(&self) -> u32 {
        self.start + self.words.len() as u32
    }

    pub fn push(&mut self, words: impl IntoIterator<Item = u64>) -> u32 {
        let first = self.end();
        self.words.extend(words);
        first
    }

    pub fn zeroes(&mut self, count: usize) -> u32 {
        self.push(std::iter::repeat_n(0, count))
    }

    pub fn get(&self, index: u32) -> Option<u64> {
        self.words.get(index.checked_sub(self.start)? as usize).copied()
    }

    pub fn set(&mut self, index: u32, word: u64) {
        self.words[(index - self.start) as usize] = word;
    }
}
