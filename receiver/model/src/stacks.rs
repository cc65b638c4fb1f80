/// Indices of frames, leaf first.
pub type Stack = [u32];

/// Stacks, stored end to end.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stacks {
    frames: Vec<u32>,
    ends: Vec<usize>,
}

impl Stacks {
    /// Returns the new stack's index.
    pub fn push(&mut self, frames: impl IntoIterator<Item = u32>) -> u32 {
        self.frames.extend(frames);
        self.ends.push(self.frames.len());
        self.ends.len() as u32 - 1
    }

    pub fn get(&self, index: u32) -> &Stack {
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous as usize]);
        &self.frames[start..self.ends[index as usize]]
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Stack> {
        (0..self.ends.len() as u32).map(|index| self.get(index))
    }

    /// Replaces every frame index.
    pub fn renumber(&mut self, mut new_index: impl FnMut(u32) -> u32) {
        self.frames.iter_mut().for_each(|frame| *frame = new_index(*frame));
    }

    pub fn clear(&mut self) {
        self.frames.clear();
        self.ends.clear();
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn size_bytes(&self) -> usize {
        size_of_val(&*self.frames) + size_of_val(&*self.ends)
    }
}
