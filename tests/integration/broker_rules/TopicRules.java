import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** The limits of managed services on new topics. The start of a topic's name chooses the service. */
public class TopicRules implements CreateTopicPolicy {
    private static final long LEAST_SEGMENT_BYTES = 50 << 20;
    private static final long MOST_MESSAGE_BYTES = 8 << 20;
    private static final Set<String> SERVERLESS_SETTINGS =
            Set.of("cleanup.policy", "compression.type", "max.message.bytes", "retention.bytes", "retention.ms");

    @Override
    public void validate(RequestMetadata request) {
        String service = request.topic().split("-")[0];
        refuseIf(service.equals("closed"), "only the platform team creates topics");
        request.configs().forEach((key, value) -> {
            if (service.equals("confluent") && key.equals("segment.bytes")) {
                refuseIf(Long.parseLong(value) < LEAST_SEGMENT_BYTES, key + " must be at least " + LEAST_SEGMENT_BYTES);
            }
            if (Set.of("confluent", "serverless").contains(service) && key.equals("max.message.bytes")) {
                refuseIf(Long.parseLong(value) > MOST_MESSAGE_BYTES, key + " must be at most " + MOST_MESSAGE_BYTES);
            }
            refuseIf(service.equals("serverless") && !SERVERLESS_SETTINGS.contains(key), key + " cannot be set");
            refuseIf(service.equals("locked") && !key.equals("cleanup.policy"), key + " cannot be set");
        });
    }

    private static void refuseIf(boolean isBroken, String rule) {
        if (isBroken) {
            throw new PolicyViolationException(rule);
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
