import java.util.Arrays;
import java.util.List;
import java.util.function.IntSupplier;

/** Stays under one stack for ever. */
public final class Parked {
    private static final long FOR_EVER = 1_000_000_000;
    private static int total;

    private Parked() {}

    private static int descend(int depth) {
        return depth == 0 ? Oracle.probe() : descend(depth - 1) + 1;
    }

    private static int größe() {
        return descend(2) + 1;
    }

    public static void main(String[] arguments) {
        System.out.println("stacks\t1");
        List<IntSupplier> suppliers = Arrays.asList(() -> größe());
        Oracle.play(FOR_EVER, () -> suppliers.forEach(supplier -> total += supplier.getAsInt()));
    }
}
