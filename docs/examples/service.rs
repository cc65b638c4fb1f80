//! A Rust service that says which span it works for. Stable Rust cannot export a thread-local
//! variable, so it links `otel_context.c`.

use std::ffi::{c_char, c_int};
use std::hint::black_box;

unsafe extern "C" {
    fn otel_publish_service(name: *const c_char) -> c_int;
    safe fn otel_enter_span(trace_id: &[u8; 16], span_id: &[u8; 8]);
    safe fn otel_leave_span();
}

#[inline(never)]
fn handle_request() {
    (0..1_000_000_000u64).for_each(|turn| _ = black_box(turn));
}

fn main() {
    // A real service has these from its tracing library.
    let trace_id = 0x4bf92f3577b34da6a3ce929d0e0e4736_u128.to_be_bytes();
    let span_id = 0x00f067aa0ba902b7_u64.to_be_bytes();

    // SAFETY: the name ends in NUL, and no other thread is publishing.
    unsafe { otel_publish_service(c"checkout".as_ptr()) };

    otel_enter_span(&trace_id, &span_id);
    handle_request();
    otel_leave_span();
}
