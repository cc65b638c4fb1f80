import java.util.List;
import java.util.function.IntSupplier;

/** Keeps each of its threads under a stack of its own for ever. */
public final class Parked {
    private static final long FOR_EVER = 1_000_000_000;
    private static int total;

    private Parked() {}

    private static int descend(int depth) {
        return depth == 0 ? Oracle.probe() : descend(depth - 1) + 1;
    }

    private static int größe() {
        return Oracle.probe() + 1;
    }

    public static void main(String[] arguments) throws InterruptedException {
        System.out.println("stacks\t2");
        List<IntSupplier> suppliers = List.of(() -> größe());
        new Thread(() -> Oracle.play(FOR_EVER, () -> total += descend(2))).start();
        // The oracle reports for one thread at a time.
        Thread.sleep(1000);
        Oracle.play(FOR_EVER, () -> suppliers.forEach(supplier -> total += supplier.getAsInt()));
    }
}
