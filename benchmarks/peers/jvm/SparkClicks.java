import static org.apache.spark.sql.functions.col;
import static org.apache.spark.sql.functions.count;
import static org.apache.spark.sql.functions.sum;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import org.apache.spark.api.java.function.FlatMapGroupsWithStateFunction;
import org.apache.spark.api.java.function.MapFunction;
import org.apache.spark.api.java.function.VoidFunction2;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Encoders;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.streaming.GroupState;
import org.apache.spark.sql.streaming.GroupStateTimeout;
import org.apache.spark.sql.streaming.OutputMode;
import scala.Tuple3;

/** The click job on Spark Structured Streaming in local mode, with RocksDB. Its output is at least once. */
public class SparkClicks {
    public static class History {
        private Map<String, Integer> clicksByAd = new HashMap<>();
        private boolean banned;

        public Map<String, Integer> getClicksByAd() {
            return clicksByAd;
        }

        /** Copies, since the map that Spark restores cannot be changed. */
        public void setClicksByAd(Map<String, Integer> restored) {
            clicksByAd = new HashMap<>(restored);
        }

        public boolean getBanned() {
            return banned;
        }

        public void setBanned(boolean banned) {
            this.banned = banned;
        }
    }

    /** Turns a user's lines into (kind, key, amount) rows, which the query then counts and sums. */
    record Screen(int threshold)
            implements FlatMapGroupsWithStateFunction<String, String, History, Tuple3<String, String, Integer>> {
        @Override
        public Iterator<Tuple3<String, String, Integer>> call(
                String user, Iterator<String> lines, GroupState<History> stored) {
            History history = stored.exists() ? stored.get() : new History();
            List<Tuple3<String, String, Integer>> rows = new ArrayList<>();
            lines.forEachRemaining(line -> {
                Click click = Click.of(line);
                boolean valid = !history.banned && history.clicksByAd.merge(click.dayAd(), 1, Integer::sum) <= threshold;
                rows.add(Tuple3.apply("counts", click.dayProvinceCityAd(), valid ? 1 : 0));
                if (valid) {
                    rows.add(Tuple3.apply("minutes", click.adMinute(), 1));
                    rows.add(Tuple3.apply("top", click.dayProvinceAd(), 1));
                } else if (!history.banned) {
                    history.banned = true;
                    rows.add(Tuple3.apply("bans", user, click.day()));
                }
            });
            stored.update(history);
            return rows.iterator();
        }
    }

    /** Writes the totals that a batch changed. A streaming query cannot rank, so the driver does. */
    record Publish(Run run) implements VoidFunction2<Dataset<Row>, Long> {
        @Override
        public void call(Dataset<Row> totals, Long batch) throws IOException {
            totals.persist();
            write(totals.where("kind <> 'top'").selectExpr(
                "concat('" + run.topic("") + "', kind) AS topic",
                "key",
                "CASE kind WHEN 'counts' THEN concat('[', rows, ',', amount, ']') ELSE string(amount) END AS value"));
            var podiums = rank(totals.where("kind = 'top'").select("key", "amount").collectAsList(), batch);
            var texts = Encoders.tuple(Encoders.STRING(), Encoders.STRING(), Encoders.STRING());
            write(totals.sparkSession().createDataset(podiums, texts).toDF("topic", "key", "value"));
            totals.unpersist();
        }

        /** Each batch saves all the podiums, so that a batch that is run again starts from the right ones. */
        private List<Tuple3<String, String, String>> rank(List<Row> contenders, long batch) throws IOException {
            Map<String, String> podiums = new HashMap<>();
            if (batch > 0) {
                for (String line : Files.readAllLines(saved(batch - 1))) {
                    String[] cells = line.split("\t");
                    podiums.put(cells[0], cells[1]);
                }
            }
            for (Row contender : contenders) {
                String key = contender.getString(0);
                podiums.merge(Podium.place(key), Podium.of(key, contender.getLong(1)), Podium::merge);
            }
            Files.write(saved(batch), podiums.keySet().stream().map(place -> place + "\t" + podiums.get(place)).toList());
            return podiums.keySet().stream().map(place -> Tuple3.apply(run.topic("top"), place, podiums.get(place))).toList();
        }

        private Path saved(long batch) {
            return Path.of(run.folder(), "podiums-" + batch);
        }

        private void write(Dataset<Row> records) {
            records.write().format("kafka").options(Map.of(
                "kafka.bootstrap.servers", run.kafka(),
                "kafka.linger.ms", "100",
                "kafka.batch.size", Run.PRODUCER_BATCH_BYTES)).save();
        }
    }

    public static void main(String[] arguments) throws Exception {
        Run run = Run.fromEnvironment();
        session().readStream().format("kafka")
            .options(Map.of(
                "kafka.bootstrap.servers", run.kafka(),
                "kafka.isolation.level", "read_committed",
                "kafka.max.poll.records", Run.POLL_RECORDS,
                "subscribe", run.input(),
                "startingOffsets", "earliest",
                "maxOffsetsPerTrigger", Integer.toString(run.pace())))
            .load()
            .select(col("value").cast("string"))
            .as(Encoders.STRING())
            .groupByKey((MapFunction<String, String>) Click::userOf, Encoders.STRING())
            .flatMapGroupsWithState(new Screen(run.threshold()), OutputMode.Append(), Encoders.bean(History.class),
                Encoders.tuple(Encoders.STRING(), Encoders.STRING(), Encoders.INT()), GroupStateTimeout.NoTimeout())
            .toDF("kind", "key", "amount")
            .groupBy("kind", "key")
            .agg(count("*").as("rows"), sum("amount").as("amount"))
            .writeStream()
            .outputMode(OutputMode.Update())
            .option("checkpointLocation", run.folder() + "/checkpoints")
            .foreachBatch(new Publish(run))
            .start()
            .awaitTermination();
    }

    private static SparkSession session() {
        String store = "spark.sql.streaming.stateStore.";
        return SparkSession.builder()
            .appName("clicks")
            .master("local[" + Run.CORES + "]")
            .config(Map.<String, Object>of(
                "spark.driver.bindAddress", "127.0.0.1",
                "spark.driver.host", "127.0.0.1",
                "spark.ui.enabled", false,
                "spark.log.level", "WARN",
                "spark.sql.shuffle.partitions", Run.CORES,
                store + "providerClass", "org.apache.spark.sql.execution.streaming.state.RocksDBStateStoreProvider",
                store + "rocksdb.blockCacheSizeMB", 64,
                store + "rocksdb.changelogCheckpointing.enabled", true,
                store + "rocksdb.trackTotalNumberOfRows", false,
                // Two stateful steps in a row could drop late rows, but without a watermark none is late.
                "spark.sql.streaming.statefulOperator.checkCorrectness.enabled", false))
            .getOrCreate();
    }
}
