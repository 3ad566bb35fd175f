from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    """Every ticket begins as "queued", so the relay works out its state when it starts."""

    dependencies = (("desk", "0002_reply_attempt"),)

    operations = (
        migrations.RemoveField(model_name="entry", name="key"),
        migrations.RemoveField(model_name="ticket", name="followed"),
        migrations.AddField(
            model_name="ticket",
            name="state",
            field=models.CharField(db_index=True, default="queued", help_text="Set by `save_state`.", max_length=16),
        ),
        migrations.AddField(
            model_name="ticket",
            name="closed_after",
            field=models.PositiveBigIntegerField(default=0, help_text="The last message that staff closed it on."),
        ),
        migrations.AddField(
            model_name="reply",
            name="approver",
            field=models.ForeignKey(
                help_text="The relay passes their approval on.",
                null=True,
                on_delete=models.PROTECT,
                to=settings.AUTH_USER_MODEL,
            ),
        ),
    )
