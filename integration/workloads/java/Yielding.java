/** Virtual threads that yield deep in their calls, and so leave their outer frames on the heap. */
public final class Yielding {
    private static int total;
    private static int collections;

    private Yielding() {}

    /** Its callers have arguments on the stack. */
    private static int descend(int depth, long a, long b, long c, long d, long e, long f, long g, long h) {
        if (depth == 0) {
            Thread.yield();
            for (int turn = 0; turn < 20; turn++) {
                total += Oracle.probe();
            }
            return 0;
        }
        // A collection makes the next yield begin a new chunk of frames.
        if (depth % 20 == 0 && collections++ < 3) {
            Thread.yield();
            System.gc();
        }
        return descend(depth - 1, b, c, d, e, f, g, h, a) + 1;
    }

    private static void outermost(int depth) {
        Oracle.play(700, () -> total += descend(depth, 1, 2, 3, 4, 5, 6, 7, 8));
    }

    public static void main(String[] arguments) throws InterruptedException {
        Thread.ofVirtual().start(() -> outermost(50)).join();
        Thread.ofVirtual().start(() -> outermost(200)).join();
    }
}
