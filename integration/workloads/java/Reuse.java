import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;

/** Loads, compiles and unloads one class after another, each under a name that its thread has too. */
public final class Reuse extends ClassLoader {
    public static volatile long sink;

    public static final class Job000 implements Runnable {
        @Override
        public void run() {
            for (int call = 0; call < 20_000; call++) {
                work000(call);
            }
        }

        private static void work000(long value) {
            for (int round = 0; round < 600; round++) {
                value = value * 31 + (value >>> 7);
            }
            sink = value;
        }
    }

    private Reuse() {}

    public static void main(String[] arguments) throws IOException, ReflectiveOperationException {
        byte[] template = Files.readAllBytes(Paths.get("Reuse$Job000.class"));
        for (int number = 100; number < 160; number++) {
            String text = new String(template, StandardCharsets.ISO_8859_1).replace("000", "" + number);
            byte[] bytes = text.getBytes(StandardCharsets.ISO_8859_1);
            Runnable job = (Runnable) new Reuse().defineClass(null, bytes, 0, bytes.length).getConstructor().newInstance();
            Thread thread = new Thread(job, "job" + number);
            thread.start();
            try {
                thread.join();
            } catch (InterruptedException interrupted) {
                return;
            }
            job = null;
            thread = null;
            System.gc();
        }
    }
}
