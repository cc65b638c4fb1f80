use std::hint::black_box;

#[inline(never)]
fn leak() {
    for _ in 0..50_000 {
        black_box(vec![1u8; 4000].leak());
    }
}

#[inline(never)]
fn churn() {
    for _ in 0..80_000 {
        black_box(Vec::<u8>::with_capacity(25_000));
    }
}

fn main() {
    leak();
    churn();
}
