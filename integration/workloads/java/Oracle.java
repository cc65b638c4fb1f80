import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;

/** Burns CPU under a stack that it prints first, as Java itself sees it with -XX:+ShowHiddenFrames. */
public final class Oracle {
    private static final long SLOWNESS = Long.getLong("slowness", 1);
    private static boolean isReporting;
    private static volatile long sink;

    private Oracle() {}

    /** Runs a scene so often that each compiler has its turn. The first run prints the stack. */
    public static void play(long milliseconds, Runnable scene) {
        long end = System.nanoTime() + milliseconds * SLOWNESS * 1_000_000;
        for (isReporting = true; isReporting || System.nanoTime() < end; isReporting = false) {
            scene.run();
        }
    }

    public static int probe() {
        return spin(isReporting ? report() : 0);
    }

    private static int report() {
        List<String> fields = new ArrayList<>();
        for (StackTraceElement frame : new Throwable().getStackTrace()) {
            fields.add(0, describe(frame));
        }
        String line = "stack\t" + String.join("\t", fields.subList(0, fields.size() - 1)) + "\n";
        byte[] bytes = line.getBytes(StandardCharsets.UTF_8);
        System.out.write(bytes, 0, bytes.length);
        System.out.flush();
        return 0;
    }

    private static String describe(StackTraceElement frame) {
        String name = frame.getClassName().split("/")[0] + "." + frame.getMethodName();
        boolean hasFile = frame.getFileName() != null && !frame.getFileName().equals("<Unknown>");
        return name + "\t" + (hasFile ? frame.getFileName() + "\t" + Math.max(0, frame.getLineNumber()) : "\t0");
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
