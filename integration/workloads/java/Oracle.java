import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;

/** Burns CPU under a stack that it prints first, as Java itself sees it. */
public final class Oracle {
    private static final StackWalker WALKER = StackWalker.getInstance(StackWalker.Option.SHOW_HIDDEN_FRAMES);
    private static boolean isReporting;
    private static volatile long sink;

    private Oracle() {}

    /** Runs a scene so often that each compiler has its turn. The first run prints the stack. */
    public static void play(long milliseconds, Runnable scene) {
        long end = System.nanoTime() + milliseconds * 1_000_000;
        for (isReporting = true; isReporting || System.nanoTime() < end; isReporting = false) {
            scene.run();
        }
    }

    public static int probe() {
        return spin(isReporting ? report() : 0);
    }

    private static int report() {
        List<String> fields = new ArrayList<>();
        WALKER.forEach(frame -> fields.add(0, describe(frame)));
        String line = "stack\t" + String.join("\t", fields.subList(0, fields.size() - 1)) + "\n";
        new PrintStream(System.out, true, StandardCharsets.UTF_8).print(line);
        System.out.flush();
        return 0;
    }

    private static String describe(StackWalker.StackFrame frame) {
        String name = frame.getClassName().split("/")[0] + "." + frame.getMethodName();
        String file = frame.getFileName() == null ? "" : frame.getFileName();
        return name + "\t" + file + "\t" + Math.max(0, frame.getLineNumber());
    }

    /** The JVM knows lines only at calls and polls, and gives other code the line of the next one. */
    private static int spin(int seed) {
        long value = seed + sink;
        for (long round = 0; round < 750; round++) {
            value = value * 6364136223846793005L + (value >>> 33);
            value = value * 6364136223846793005L + (value >>> 33);
            value = value * 6364136223846793005L + (value >>> 33);
            value = value * 6364136223846793005L + (value >>> 33);
            endRound(value);
        }
        sink = value;
        return 0;
    }

    /** A call that follows the work of each round, wherever the compiler lays the loop. */
    private static void endRound(long value) {}
}
