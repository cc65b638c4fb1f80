//! main > total > price, where price is inlined and its time is on line 5.
var sink: u64 = 0;
inline fn price(item: u64) void {
    var i: u64 = 0;
    while (i < 300000) : (i += 1) @as(*volatile u64, &sink).* +%= i ^ item;
}
noinline fn total() void {
    var item: u64 = 0;
    while (item < 600) : (item += 1) price(item);
}
pub fn main() void {
    total();
}
