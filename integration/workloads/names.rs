//! A Rust method that burns CPU.

use std::hint::black_box;

mod shop {
    pub struct Cart(pub u64);

    impl Cart {
        #[inline(never)]
        pub fn total(&self) -> u64 {
            (0..self.0).fold(0, |sum, item| super::black_box(sum + item))
        }
    }
}

fn main() {
    for _ in 0..black_box(300) {
        black_box(shop::Cart(black_box(1_000_000)).total());
    }
}
