# Makes the secrets and the certificates, once.
set -eu
cd /etc/meshmq
[ ! -e done ] || exit 0
umask 077
for name in admin-password metrics-token link-secret eu-secret us-secret ap-secret; do
    python -c 'import secrets; print(secrets.token_hex(24), end="")' >"$name"
done
for node in eu1 eu2 eu3 eu-s1 us1 ap1; do
    meshmq certs node "$node" "$node.region" --folder . --days 3650 --replace
done
# Prometheus runs as another user, so it gets a volume that holds only this token.
install -m 644 metrics-token /var/lib/meshmq
touch done
rm ca.key
