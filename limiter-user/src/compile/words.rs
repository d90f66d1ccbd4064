//! The flat array that tries and the classifier are compiled into.

#[derive(Clone, Debug, Default)]
pub struct Words(pub Vec<u64>);

impl Words {
    /// An array whose word 0 is taken, so that an index of zero can mean "none".
    pub fn new() -> Self {
        Self(vec![0])
    }

    /// The index of the next word to be added.
    pub fn end(&self) -> u32 {
        self.0.len() as u32
    }

    pub fn push(&mut self, words: impl IntoIterator<Item = u64>) -> u32 {
        let first = self.end();
        self.0.extend(words);
        first
    }

    pub fn zeroes(&mut self, count: usize) -> u32 {
        self.push(std::iter::repeat_n(0, count))
    }
}
