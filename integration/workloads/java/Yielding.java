/** A virtual thread that yields deep in its calls, and so leaves its outer frames on the heap. */
public final class Yielding {
    private Yielding() {}

    private static void descend(int depth) {
        if (depth > 0) {
            descend(depth - 1);
            return;
        }
        Oracle.play(600, () -> {
            Thread.yield();
            for (int turn = 0; turn < 50; turn++) {
                Oracle.probe();
            }
        });
    }

    private static void outermost() {
        descend(50);
    }

    public static void main(String[] arguments) throws InterruptedException {
        Thread.ofVirtual().start(Yielding::outermost).join();
    }
}
