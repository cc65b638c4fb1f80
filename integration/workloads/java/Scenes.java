import java.util.Arrays;
import java.util.List;
import java.util.function.IntSupplier;

/** Ways in which Java code is called. */
public final class Scenes {
    private static int total;

    private Scenes() {}

    static final class Ledger {
        Ledger() {
            total += Oracle.probe();
        }

        int rank() {
            return audit() + 1;
        }

        private synchronized int audit() {
            try {
                throw new IllegalStateException();
            } catch (IllegalStateException expected) {
                return größe() + 1;
            }
        }

        private static int größe() {
            return 𠮷() + 1;
        }

        private static int 𠮷() {
            return Oracle.probe() + 1;
        }
    }

    private static int descend(int depth) {
        return depth == 0 ? Oracle.probe() : descend(depth - 1) + 1;
    }

    private static int first() {
        return second() + 1;
    }

    private static int second() {
        return third() + 1;
    }

    private static int third() {
        return Oracle.probe() + 1;
    }

    /** In relay.c. It calls `callback`. */
    private static native int relay();

    private static int callback() {
        return Oracle.probe();
    }

    public static void main(String[] arguments) throws InterruptedException {
        System.load(arguments[0]);
        List<IntSupplier> suppliers = Arrays.asList(() -> Oracle.probe(), () -> first(), () -> second(), () -> third());
        Oracle.play(700, () -> total += first());
        Oracle.play(400, () -> total += new Ledger().rank());
        Oracle.play(500, () -> suppliers.forEach(supplier -> total += supplier.getAsInt()));
        Oracle.play(300, () -> total += suppliers.stream().limit(1).mapToInt(IntSupplier::getAsInt).sum());
        Oracle.play(300, () -> total += descend(300));
        Oracle.play(400, () -> total += relay());
        Thread worker = new Thread(() -> Oracle.play(200, () -> total += second()));
        worker.start();
        worker.join();
    }
}
