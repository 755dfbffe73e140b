import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.BufferedOutputStream;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.CompletableFuture;

/**
 * Runs one engine after another in a JVM that stays warm. Each line of stdin names a file of settings. The engine prints
 * values until it has had `records` of them. FILE.done then holds their count, and their rate from the first batch on.
 */
public final class ServeDebezium implements DebeziumEngine.ChangeConsumer<ChangeEvent<String, String>> {
    private static final PrintStream OUT =
            new PrintStream(new BufferedOutputStream(new FileOutputStream(FileDescriptor.out), 1 << 19));

    private final CompletableFuture<String> outcome = new CompletableFuture<>();
    private final long wanted;
    private long count;
    private long countAtStart;
    private long start;

    private ServeDebezium(long wanted) {
        this.wanted = wanted;
    }

    public static void main(String[] arguments) throws Exception {
        var jobs = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String file = jobs.readLine(); file != null; file = jobs.readLine()) {
            Properties settings = new Properties();
            try (var reader = Files.newBufferedReader(Path.of(file))) {
                settings.load(reader);
            }
            Files.writeString(Path.of(file + ".done"), run(settings) + "\n");
        }
    }

    private static String run(Properties settings) throws Exception {
        var consumer = new ServeDebezium(Long.parseLong(settings.getProperty("records")));
        try (var engine = DebeziumEngine.create(Json.class).using(settings).notifying(consumer).build()) {
            new Thread(engine).start();
            return consumer.outcome.get();
        }
    }

    @Override
    public void handleBatch(
            List<ChangeEvent<String, String>> records,
            DebeziumEngine.RecordCommitter<ChangeEvent<String, String>> committer)
            throws InterruptedException {
        for (var record : records) {
            OUT.writeBytes(record.value().getBytes(StandardCharsets.UTF_8));
            OUT.write('\n');
            committer.markProcessed(record);
        }
        OUT.flush();
        committer.markBatchFinished();
        count += records.size();
        if (countAtStart == 0) {
            countAtStart = count;
            start = System.nanoTime();
        }
        if (count >= wanted) {
            outcome.complete(count + " " + (count - countAtStart) * 1e9 / (System.nanoTime() - start));
        }
    }
}
