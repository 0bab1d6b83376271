import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.serialization.SimpleStringSchema;
import org.apache.flink.api.common.state.MapState;
import org.apache.flink.api.common.state.MapStateDescriptor;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.tuple.Tuple3;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.KeyedProcessFunction;
import org.apache.flink.streaming.api.operators.AbstractStreamOperator;
import org.apache.flink.streaming.api.operators.OneInputStreamOperator;
import org.apache.flink.streaming.runtime.streamrecord.StreamRecord;
import org.apache.flink.util.Collector;
import org.apache.flink.util.OutputTag;
import org.apache.kafka.clients.producer.ProducerRecord;

/**
 * The click job on Flink's DataStream API, in one JVM, with RocksDB and an exactly-once sink.
 * A change is (a letter for its kind and then its key, gross, valid). A result is (kind, key, JSON).
 */
public class FlinkClicks {
    static final long REPEAT_MS = 10_000;
    static final int BURST_CLICKS = 20;
    static final TypeInformation<Tuple3<String, Long, Long>> CHANGE = Types.TUPLE(Types.STRING, Types.LONG, Types.LONG);
    static final TypeInformation<Tuple3<String, String, String>> RESULT =
        Types.TUPLE(Types.STRING, Types.STRING, Types.STRING);
    static final OutputTag<Tuple3<String, String, String>> CONTENDERS = new OutputTag<>("contenders", RESULT);

    /** Judges by user. Changes are summed on the heap until a checkpoint, so only sums are shuffled again. */
    static class Screen extends AbstractStreamOperator<Tuple3<String, Long, Long>>
            implements OneInputStreamOperator<String, Tuple3<String, Long, Long>> {
        private final int threshold;
        private final boolean withRules;
        private transient ValueState<Integer> bannedOn;
        private transient MapState<String, Integer> clicksByAd;
        private transient MapState<String, long[]> timesByAd;
        private transient MapState<Long, Integer> clicksByMinute;
        private transient Map<String, long[]> sums;

        Screen(int threshold, boolean withRules) {
            this.threshold = threshold;
            this.withRules = withRules;
        }

        @Override
        public void open() {
            sums = new HashMap<>();
            bannedOn = getRuntimeContext().getState(new ValueStateDescriptor<>("banned-on", Types.INT));
            clicksByAd = getRuntimeContext().getMapState(new MapStateDescriptor<>("by-ad", Types.STRING, Types.INT));
            if (withRules) {
                timesByAd = getRuntimeContext().getMapState(new MapStateDescriptor<>("times", String.class, long[].class));
                clicksByMinute = getRuntimeContext().getMapState(new MapStateDescriptor<>("by-minute", Types.LONG, Types.INT));
            }
        }

        @Override
        public void processElement(StreamRecord<String> line) throws Exception {
            Click click = Click.of(line.getValue());
            long[] city = sum("C" + click.dayProvinceCityAd());
            city[0]++;
            if (bannedOn.value() != null) {
                return;
            }
            if (withRules ? passesRules(click) : passesThreshold(click)) {
                city[1]++;
                sum("M" + click.adMinute())[1]++;
                sum("P" + click.dayProvinceAd())[1]++;
            }
        }

        private boolean passesThreshold(Click click) throws Exception {
            String ad = click.dayAd();
            Integer earlier = clicksByAd.get(ad);
            int clicks = 1 + (earlier == null ? 0 : earlier);
            if (bans(click, clicks)) {
                return false;
            }
            clicksByAd.put(ad, clicks);
            return true;
        }

        /** A pair's times serve the threshold too, so the repeat rule costs no further read or write. */
        private boolean passesRules(Click click) throws Exception {
            String ad = click.dayAd();
            long[] earlier = timesByAd.get(ad);
            long[] times = earlier == null ? new long[1] : Arrays.copyOf(earlier, earlier.length + 1);
            if (bans(click, times.length)) {
                return false;
            }
            boolean repeat = false;
            for (int index = 0; index < times.length - 1; index++) {
                repeat |= Math.abs(click.time() - times[index]) <= REPEAT_MS;
            }
            times[times.length - 1] = click.time();
            timesByAd.put(ad, times);
            Integer before = clicksByMinute.get(click.minute());
            int inMinute = 1 + (before == null ? 0 : before);
            clicksByMinute.put(click.minute(), inMinute);
            return !repeat && inMinute <= BURST_CLICKS;
        }

        private boolean bans(Click click, int clicks) throws Exception {
            if (clicks > threshold) {
                bannedOn.update(click.day());
                sum("B" + click.user())[1] = click.day();
            }
            return clicks > threshold;
        }

        @Override
        public void prepareSnapshotPreBarrier(long checkpointId) {
            sums.forEach((key, sum) -> output.collect(new StreamRecord<>(Tuple3.of(key, sum[0], sum[1]))));
            sums.clear();
        }

        private long[] sum(String key) {
            return sums.computeIfAbsent(key, absent -> new long[2]);
        }
    }

    static class Count extends KeyedProcessFunction<String, Tuple3<String, Long, Long>, Tuple3<String, String, String>> {
        private transient ValueState<long[]> stored;

        @Override
        public void open(OpenContext context) {
            stored = getRuntimeContext().getState(new ValueStateDescriptor<>("totals", long[].class));
        }

        @Override
        public void processElement(Tuple3<String, Long, Long> change, Context context,
                Collector<Tuple3<String, String, String>> results) throws Exception {
            long[] total = stored.value();
            if (total == null) {
                total = new long[2];
            }
            total[0] += change.f1;
            total[1] += change.f2;
            stored.update(total);
            String key = change.f0.substring(1);
            switch (change.f0.charAt(0)) {
                case 'B' -> results.collect(Tuple3.of("bans", key, Long.toString(total[1])));
                case 'C' -> results.collect(Tuple3.of("counts", key, "[" + total[0] + "," + total[1] + "]"));
                case 'M' -> results.collect(Tuple3.of("minutes", key, Long.toString(total[1])));
                default -> context.output(CONTENDERS, Tuple3.of("top", Podium.place(key), Podium.of(key, total[1])));
            }
        }
    }

    static class Rank
            extends KeyedProcessFunction<String, Tuple3<String, String, String>, Tuple3<String, String, String>> {
        private transient ValueState<String> stored;

        @Override
        public void open(OpenContext context) {
            stored = getRuntimeContext().getState(new ValueStateDescriptor<>("podium", Types.STRING));
        }

        @Override
        public void processElement(Tuple3<String, String, String> contender, Context context,
                Collector<Tuple3<String, String, String>> results) throws Exception {
            String before = stored.value();
            String after = before == null ? contender.f2 : Podium.merge(before, contender.f2);
            if (!after.equals(before)) {
                stored.update(after);
                results.collect(Tuple3.of("top", contender.f1, after));
            }
        }
    }

    public static void main(String[] arguments) throws Exception {
        Run run = Run.fromEnvironment();
        var flink = StreamExecutionEnvironment.createLocalEnvironment(Run.CORES, configuration(run));
        KafkaSource<String> lines = KafkaSource.<String>builder()
            .setBootstrapServers(run.kafka())
            .setGroupId(run.id())
            .setTopics(run.input())
            .setProperty("isolation.level", "read_committed")
            .setProperty("max.poll.records", Run.POLL_RECORDS)
            .setValueOnlyDeserializer(new SimpleStringSchema())
            .build();
        var counted = flink.fromSource(lines, WatermarkStrategy.noWatermarks(), "lines")
            .keyBy(Click::userOf, Types.STRING)
            .transform("screen", CHANGE, new Screen(run.threshold(), run.withRules()))
            .keyBy(change -> change.f0, Types.STRING)
            .process(new Count(), RESULT);
        counted.sinkTo(sink(run, "count"));
        counted.getSideOutput(CONTENDERS)
            .keyBy(contender -> contender.f1, Types.STRING)
            .process(new Rank(), RESULT)
            .sinkTo(sink(run, "rank"));
        flink.execute("clicks");
    }

    private static Configuration configuration(Run run) {
        Map<String, String> options = new HashMap<>(Map.of(
            "execution.checkpointing.interval", "5 s",
            "execution.checkpointing.dir", "file://" + run.folder() + "/checkpoints",
            "execution.checkpointing.incremental", "true",
            "state.backend.type", "rocksdb",
            "state.backend.rocksdb.use-bloom-filter", "true",
            // Under managed memory the filters share the block cache. Once they outgrow it, each look-up
            // reads a whole filter from its file, and a run of 10 million clicks slows to a crawl.
            "state.backend.rocksdb.memory.managed", "false",
            "state.backend.rocksdb.block.cache-size", "256 mb",
            "pipeline.object-reuse", "true",
            "pipeline.generic-types", "false",
            "restart-strategy.type", "disable"));
        options.put("web.submit.enable", "false");
        for (String listener : "rest.address rest.bind-address jobmanager.bind-host taskmanager.host taskmanager.bind-host"
                .split(" ")) {
            options.put(listener, "127.0.0.1");
        }
        return Configuration.fromMap(options);
    }

    private static KafkaSink<Tuple3<String, String, String>> sink(Run run, String step) {
        KafkaRecordSerializationSchema<Tuple3<String, String, String>> toRecord = (result, context, timestamp) ->
            new ProducerRecord<>(run.topic(result.f0),
                result.f1.getBytes(StandardCharsets.UTF_8), result.f2.getBytes(StandardCharsets.UTF_8));
        return KafkaSink.<Tuple3<String, String, String>>builder()
            .setBootstrapServers(run.kafka())
            .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
            .setTransactionalIdPrefix(run.id() + "-" + step)
            // Flink's default is an hour, which a broker refuses.
            .setProperty("transaction.timeout.ms", "600000")
            .setProperty("linger.ms", "100")
            .setProperty("batch.size", Run.PRODUCER_BATCH_BYTES)
            .setRecordSerializer(toRecord)
            .build();
    }
}
