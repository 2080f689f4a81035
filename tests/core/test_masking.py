import pytest

from connectonion.core.masking import mask, mask_logins, mask_words

SECRETS = [
    ("app --db-password=hunter2 --port=1", "app --db-password=*** --port=1"),
    ("app --token hunter2 run", "app --token *** run"),
    ("app --api-key 'hunter2!' run", "app --api-key '***' run"),
    ("env PGPASSWORD=hunter2 MYSQL_PWD=hunter2 PWD=/srv psql", "env PGPASSWORD=*** MYSQL_PWD=*** PWD=/srv psql"),
    ('SECRET_KEY_BASE="hunter2" rails s', 'SECRET_KEY_BASE="***" rails s'),
    ("docker run --env=AWS_SECRET_ACCESS_KEY=hun/ter+2= app", "docker run --env=AWS_SECRET_ACCESS_KEY=*** app"),
    ("java -Dspring.datasource.password=hunter2 -jar a", "java -Dspring.datasource.password=*** -jar a"),
    ("redis-server --requirepass hunter2", "redis-server --requirepass ***"),
    ("psql postgres://app:hun@ter2@db:5432/app", "psql postgres://***@db:5432/app"),
    ("psql postgres://app:hun/ter2@db/app", "psql postgres://***@db/app"),
    ("git clone https://hunter2@example.com/a@b.git", "git clone https://***@example.com/a@b.git"),
    ("redis-cli -u redis://:hunter2@db", "redis-cli -u redis://***@db"),
    ("curl -fsSu me:hunter2 example.com", "curl -fsSu *** example.com"),
    ("/usr/bin/curl example.com --user 'hunter2:' -v", "/usr/bin/curl example.com --user '***' -v"),
    ("rsync ssh://me:hunter2@box/a", "rsync ssh://***@box/a"),
]
HARMLESS = [
    "git clone ssh://git@example.com/a.git",
    "curl http://localhost:8080/users/a@b.c",
    "docker login --password-stdin example.com",
    "restic --password-command=reboot --password-file pw.txt",
    "GIT_ASKPASS=/tmp/x sudo --askpass reboot",
    "psql --no-password app",
    "llm --max-tokens 100 --author=me --token --verbose",
    "TOKEN= reboot",
    "curl -u me example.com:8080",
    "curl example.com; docker run -u 1000:1000 app",
    "grep -r token src",
]


@pytest.mark.parametrize("plain_words_only", [False, True])
def test_secrets_are_masked_and_nothing_else(plain_words_only):
    for line, expected in [*SECRETS, *zip(HARMLESS, HARMLESS, strict=True)]:
        assert mask(line, plain_words_only=plain_words_only) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("bash -c 'TOKEN=hunter2 ./deploy; ls'", "bash -c 'TOKEN=*** ./deploy; ls'"),
        ("bash -c 'app --token=hunter2'", "bash -c 'app --token=***'"),
        ("app --token=hunter2;reboot", "app --token=***;reboot"),
        ("curl -H 'Authorization: Bearer hunter2' x", "curl -H 'Authorization: Bearer ***' x"),
        ("curl 'http://x/?access_token=hunter2&a=1'", "curl 'http://x/?access_token=***&a=1'"),
        ("""curl -d '{"password":"hunter2","a":1}'""", """curl -d '{"password":"***","a":1}'"""),
        ("      API_TOKEN: hunter2", "      API_TOKEN: ***"),
    ],
)
def test_a_record_keeps_all_that_is_around_a_secret(line, expected):
    assert mask(line, plain_words_only=True) == expected
    assert "hunter2" not in mask(line)


@pytest.mark.parametrize(
    "line",
    [
        "TOKEN=reboot; $TOKEN",
        'TOKEN=reboot bash -c "${TOKEN}"',
        "TOKEN=reboot; a=TOKEN; ${!a}",
        "export TOKEN=reboot; printenv TOKEN | sh",
        "sh -c '$1' --token reboot",
        "TOKEN='rm -rf /' app",
        "app --password=$(reboot)",
        "app --password=a`reboot`",
        "app --password='a'$(reboot)",
        "echo 'a --password=';reboot;''",
        "app --password\nreboot",
        "curl http://a:$(reboot)@example.com",
        "echo http://a;reboot;@example.com",
        "rm -r -- --token /srv",
        "grep password: notes.txt",
    ],
)
def test_no_command_hides_in_a_record(line):
    assert mask(line, plain_words_only=True) == line


def test_a_listing_masks_any_value():
    assert (
        mask("app --password=a$b;c(d) -v\nsh -c app --token 'a b'") == "app --password=*** -v\nsh -c app --token '***'"
    )
    assert mask_logins("url = https://me:a$b@example.com token=1") == "url = https://***@example.com token=1"


def test_an_argument_is_masked_whole():
    words = ["app", "--token", "a b", "DB_PASS=a b", "--password", "-v", "sh -c 'app --token=a' b", "--token=a", "c"]
    masked = [
        "app",
        "--token",
        "***",
        "DB_PASS=***",
        "--password",
        "-v",
        "sh -c 'app --token=*** b",
        "--token=***",
        "c",
    ]
    assert mask_words(words) == masked


def test_only_curls_own_login_is_masked_among_a_programs_words():
    assert mask_words(["/bin/curl", "-u", "me:two words", "a:1"]) == ["/bin/curl", "-u", "***", "a:1"]
    assert mask_words(["docker", "run", "-u", "1:1"]) == ["docker", "run", "-u", "1:1"]
