import static java.nio.charset.StandardCharsets.UTF_8;

import java.net.URI;
import java.net.URLDecoder;
import java.security.GeneralSecurityException;
import java.security.MessageDigest;
import java.time.LocalDateTime;
import java.time.ZoneOffset;
import java.time.format.DateTimeFormatter;
import java.util.*;
import java.util.stream.Collectors;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import javax.security.auth.callback.Callback;
import javax.security.auth.callback.UnsupportedCallbackException;
import org.apache.kafka.common.security.oauthbearer.*;
import org.apache.kafka.common.security.oauthbearer.internals.unsecured.OAuthBearerUnsecuredValidatorCallbackHandler;

/**
 * Makes one listener stand in for two services. A JWT goes to Kafka's own validator, and needs Confluent Cloud's two
 * extensions. Any other token is checked as one for MSK, by an implementation of Signature Version 4 that shares no code
 * with optail's.
 */
public class TokenValidator extends OAuthBearerUnsecuredValidatorCallbackHandler {
    private static final Map<String, String> EXTENSIONS =
        Map.of("logicalCluster", "lkc-abc123", "identityPoolId", "pool-AbCd");

    private record IamToken(String value, long lifetimeMs) implements OAuthBearerToken {
        public Set<String> scope() { return Set.of(); }
        public String principalName() { return "optail"; }
        public Long startTimeMs() { return null; }
    }

    @Override
    public void handle(Callback[] callbacks) throws UnsupportedCallbackException {
        if (callbacks[0] instanceof OAuthBearerExtensionsValidatorCallback callback) {
            if (!(callback.token() instanceof IamToken)) {
                EXTENSIONS.forEach((name, value) -> {
                    if (value.equals(callback.inputExtensions().map().get(name))) callback.valid(name);
                    else callback.error(name, "unknown");
                });
            }
        } else if (callbacks[0] instanceof OAuthBearerValidatorCallback callback && !callback.tokenValue().contains(".")) {
            try {
                callback.token(verify(callback.tokenValue()));
            } catch (GeneralSecurityException | RuntimeException error) {
                callback.error("invalid_token", null, null);
            }
        } else {
            super.handle(callbacks);
        }
    }

    /** The secret of a key is "sesame/" and its id. The id of a role's key is "ASIA" and its expiry in Unix seconds. */
    private static IamToken verify(String token) throws GeneralSecurityException {
        URI url = URI.create(new String(Base64.getUrlDecoder().decode(token), UTF_8));
        Map<String, String> query = new TreeMap<>();
        for (String pair : url.getRawQuery().split("&")) query.put(pair.split("=")[0], pair.split("=")[1]);
        String signature = query.remove("X-Amz-Signature"), date = query.get("X-Amz-Date");
        query.remove("User-Agent");
        String keyId = URLDecoder.decode(query.get("X-Amz-Credential"), UTF_8).split("/")[0];

        String signedQuery = query.entrySet().stream().map(Object::toString).collect(Collectors.joining("&"));
        String request = "GET\n/\n" + signedQuery + "\nhost:kafka.eu-west-1.amazonaws.com\n\nhost\n" + sha256("");
        String scope = date.substring(0, 8) + "/eu-west-1/kafka-cluster/aws4_request";
        byte[] key = ("AWS4sesame/" + keyId).getBytes(UTF_8);
        for (String part : scope.split("/")) key = hmac(key, part);
        byte[] expected = hmac(key, "AWS4-HMAC-SHA256\n" + date + "\n" + scope + "\n" + sha256(request));

        LocalDateTime signedAt = LocalDateTime.parse(date, DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmss'Z'"));
        long expiry = signedAt.toEpochSecond(ZoneOffset.UTC) + Long.parseLong(query.get("X-Amz-Expires"));
        boolean isOfRole = keyId.startsWith("ASIA");
        if (isOfRole) expiry = Math.min(expiry, Long.parseLong(keyId.substring(4)));
        if (!HexFormat.of().formatHex(expected).equals(signature)
            || !"kafka-cluster%3AConnect".equals(query.get("Action"))
            || isOfRole != query.containsKey("X-Amz-Security-Token")
            || expiry * 1000 < System.currentTimeMillis()) {
            throw new GeneralSecurityException();
        }
        return new IamToken(token, expiry * 1000);
    }

    private static String sha256(String text) throws GeneralSecurityException {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes(UTF_8)));
    }

    private static byte[] hmac(byte[] key, String text) throws GeneralSecurityException {
        Mac mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes(UTF_8));
    }
}
